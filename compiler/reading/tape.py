"""Notes each torch function that a cell calls, while it computes one real step.

This happens at every call of a layer, so it must be quick. The notes are plain tuples. If they
equal those of an earlier call, the cell still computes the same, so that call's graph serves again.
"""

import sys
from collections.abc import Callable, Container, Sequence
from numbers import Integral, Real
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from handgrad.compiler.functions import FUNCTIONS, is_random, plain_name
from handgrad.private_apis.torch_autograd import is_inside_function

TORCH_FOLDER = str(Path(torch.__file__).parent)
TENSOR, NUMBER, UNKNOWN = "tensor", "number", "unknown"
# The answers to these are the same at every step, so they need no note.
_QUESTIONS = frozenset(
    "size shape dim ndim ndimension len numel nelement dtype device is_cuda is_cpu layout "  # noqa: SIM905
    "is_floating_point is_complex is_sparse is_nested element_size get_device hash".split()
)
_PLAIN = frozenset(
    [type(None), type(...), bool, str, torch.dtype, torch.device, torch.memory_format]
)


class Note(NamedTuple):
    """One call. In its arguments, (TENSOR, k) and (NUMBER, k) stand for the tape's k-th of each."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    results: Any
    gradient: str  # "usual", "none" under torch.no_grad(), or "own" inside an autograd.Function


def name_of(function: Callable[..., Any]) -> str:
    """As torch spells it. A property, such as `x.T`, arrives as its getter."""
    name = getattr(function, "__name__", "an unnamed function")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name  # type: ignore[attr-defined]


_kinds: dict[Callable[..., Any], tuple[bool, bool]] = {}


def _kind(function: Callable[..., Any]) -> tuple[bool, bool]:
    """Whether it is only a question, and whether its whole numbers are quantities, not sizes."""
    name = plain_name(name_of(function))
    _kinds[function] = name in _QUESTIONS, name in FUNCTIONS
    return _kinds[function]


class Tape(TorchFunctionMode):
    """`arguments` are the first tensors. `known` has the id of every other that the cell holds."""

    def __init__(self, arguments: Sequence[Tensor], known: Container[int]) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        self.shapes: list[Any] = []
        self.outside: list[tuple[int, torch.dtype, bool]] = []  # its place, and whether it is known
        self.notes: list[tuple[Any, ...]] = []  # each has the fields of a Note
        self.lines: list[tuple[str, int]] = []  # where in the user's code each call was made
        self._places: dict[int, int] = {}
        self.arguments = len(arguments)
        self.known, self._without_gradient = known, not torch.is_grad_enabled()
        for tensor in arguments:
            self.place(tensor)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_question, has_quantities = _kinds.get(function) or _kind(function)
        if is_question:
            return function(*args, **kwargs or {})
        arguments = tuple([self._encoded(x, has_quantities) for x in args])
        options: tuple[Any, ...] = ()
        if kwargs:
            options = tuple([(key, self._encoded(x, has_quantities)) for key, x in kwargs.items()])
        result = function(*args, **kwargs or {})
        gradient = "usual"
        if not (torch.is_grad_enabled() or self._without_gradient):
            gradient = "own" if is_inside_function() else "none"
        self.notes.append((function, arguments, options, self._results(result), gradient))
        frame = sys._getframe(1)
        while frame.f_code.co_filename.startswith(TORCH_FOLDER) and frame.f_back:
            frame = frame.f_back
        self.note_frame(frame)
        return result

    def note_frame(self, frame: FrameType) -> None:
        self.lines.append((frame.f_code.co_filename, frame.f_lineno))

    def place(self, tensor: Tensor) -> int:
        """A tensor that no noted call has made comes from outside the step."""
        place = self._places.get(id(tensor))
        if place is None:
            place = self._add(tensor)
            self.outside.append((place, tensor.dtype, id(tensor) in self.known))
        return place

    def _add(self, tensor: Tensor) -> int:
        self._places[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)
        self.shapes.append(tensor.shape)
        return len(self.tensors) - 1

    def _results(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            place = self._places.get(id(result))
            return self._add(result) if place is None else place
        if isinstance(result, tuple | list) and result and isinstance(result[0], Tensor):
            return tuple([self._results(part) for part in result])
        return None

    def _encoded(self, x: Any, has_quantities: bool) -> Any:
        if (place := self._places.get(id(x))) is not None:
            return TENSOR, place
        if isinstance(x, Tensor):
            return TENSOR, self.place(x)
        kind = type(x)
        if kind in _PLAIN or (kind is int and not has_quantities):
            return x
        if isinstance(x, tuple | list):
            items = [self._encoded(item, has_quantities) for item in x]
            return kind if kind in (list, torch.Size) else tuple, *items
        if kind is slice:
            return slice, *(self._encoded(end, False) for end in (x.start, x.stop, x.step))
        if kind is float or isinstance(x, Real):
            if isinstance(x, Integral) and not has_quantities:
                return int(x)
            # It stays out of the notes, so that it can change without a new compilation.
            self.numbers.append(float(x))
            return NUMBER, len(self.numbers) - 1
        return UNKNOWN, kind.__name__

    def has(self, tensor: Tensor) -> bool:
        return id(tensor) in self._places

    def is_made_from_weights(self, tensor: Tensor) -> bool:
        """Whether the step made it, and neither from its arguments nor by chance."""
        varying = set(range(self.arguments))
        for function, arguments, options, results, _ in self.notes:
            operands = tensors_in((*arguments, *(x for _, x in options)))
            if is_random(name_of(function)) or varying.intersection(operands):
                varying.update(places_in(results) or operands[:1])
        return self.has(tensor) and self.place(tensor) not in varying

    def signature(self) -> tuple[Any, ...]:
        """All that the step's graph depends on."""
        return tuple(self.notes), tuple(self.shapes), tuple(self.outside)


def tensors_in(encoded: Any) -> list[int]:
    if not isinstance(encoded, tuple):
        return []
    if encoded[:1] == (TENSOR,):
        return [encoded[1]]
    return [place for item in encoded for place in tensors_in(item)]


def places_in(results: Any) -> list[int]:
    """The tensors that a call returned."""
    if isinstance(results, tuple):
        return [place for place in results if place is not None]
    return [] if results is None else [results]


def call_cell(tape: Tape, cell: Callable[..., Any], *arguments: Any) -> Any:
    with tape:
        return cell(*arguments)
