"""The pass that turns a tape into a graph. It goes through the notes, and follows the labels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from handgrad.compiler.functions import FUNCTIONS, apply_function, is_random, plain_name
from handgrad.compiler.graph import Graph, Obstacle, Part, Step
from handgrad.compiler.reading import moves
from handgrad.compiler.reading.chance import DRAWS
from handgrad.compiler.reading.elements import Elements
from handgrad.compiler.reading.moves import MOVES, SHAPED_AS
from handgrad.compiler.reading.operations import OPERATIONS
from handgrad.compiler.reading.sources import Number, Sources, Weight
from handgrad.compiler.reading.tape import (
    NUMBER,
    TENSOR,
    UNKNOWN,
    Note,
    Tape,
    name_of,
    places_in,
    tensors_in,
)

CONVERSIONS = (
    "to",
    "type",
    "type_as",
    "float",
    "double",
    "half",
    "bfloat16",
    "bool",
    "cpu",
    "cuda",
)
FILLINGS = {"zeros": 0.0, "ones": 1.0, "empty": 0.0, "new": 0.0}
# Where these are None, they change nothing.
_IDLE_OPTIONS = ("out", "dtype", "generator")
_NOT_IN_PLACE = ("__invert__", "__index__", "__int__", "__iter__")


class Reader:
    """The tape's first tensors are x and the states. `results` are the outputs, then the states."""

    def __init__(
        self, tape: Tape, states: int, results: Sequence[int], always_gathers: bool = False
    ) -> None:
        x, graph = tape.tensors[0], Graph()
        self.tape, self.sources = tape, Sources(graph, x)
        self.elements = Elements(graph, self.sources, len(x), always_gathers)
        self._labels: dict[int, Tensor] = {}  # by place, for what depends on examples or chance
        self._made = 0  # how many of the tape's tensors exist by now
        self._fillings: dict[int, Number | float] = {}
        self._outside = {place: is_known for place, _, is_known in tape.outside}
        self._is_mixed = x.dtype.itemsize < 4 or torch.is_autocast_enabled(x.device.type)

        leaves = [graph.leaf("input", x[0].numel(), 0)]
        leaves += [graph.leaf("previous", tape.tensors[1 + k][0].numel(), k) for k in range(states)]
        for place, leaf in enumerate(leaves):
            self._labels[place] = self.elements.of_examples(leaf, tape.shapes[place])
            self._outside[place] = True
        for note, (file, line) in zip(tape.notes, tape.lines, strict=True):
            try:
                self._follow(Note(*note))
            except (Obstacle, TypeError, AttributeError, RuntimeError, IndexError) as error:
                # torch took these arguments, so any other error means that we cannot.
                cause = error if isinstance(error, Obstacle) else "uses an unusual form of a call"
                raise Obstacle(f"{cause}, in {name_of(note[0])} at {file}:{line}") from None

        values = [self.elements.by_example(self.labels(place)) for place in results]
        outputs, new = values[:-states], values[-states:]
        shapes = self.sources.shapes([y.width for y in new], [y.width for y in outputs])
        by_part = {Part(k): output for k, output in enumerate(outputs)}
        self.step = Step(graph, shapes, dict(zip(leaves[1:], new, strict=True)), by_part)

    def labels(self, place: int) -> Tensor:
        """Those of a tensor whose first axis goes over the examples."""
        operand = self._operand(place)
        if isinstance(operand, Tensor):
            return operand
        first_of_x = self._labels[0].reshape(self.elements.batch, -1)[:, 0]
        examples = first_of_x.view(-1, *[1] * (operand.tensor.dim() - 1))
        return self.elements.each(lambda weight, _: weight, operand, examples)

    def depends_on_examples(self, place: int) -> bool:
        return place in self._labels

    def _operand(self, place: int) -> Tensor | Weight:
        if place in self._labels:
            return self._labels[place]
        if not self._outside.get(place, True):
            raise Obstacle("uses a tensor from unseen code, such as TorchScript, NumPy or Variable")
        tensor = self.tape.tensors[place]
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise Obstacle("uses a sparse tensor, or a subclass of Tensor")
        if tensor.is_complex():
            raise Obstacle("uses complex numbers")
        strides = () if place in self._outside else tensor.stride()
        repeated = tuple(axis for axis, stride in enumerate(strides) if stride == 0)
        if repeated:
            self.sources.conditions.append(lambda tape: tape.tensors[place].stride() == strides)
        return Weight(place, tensor, repeated, self._fillings.get(place))

    def _decoded(self, x: Any) -> Any:
        if not isinstance(x, tuple):
            return x
        kind, *items = x
        if kind == TENSOR:
            return self._operand(items[0])
        if kind == NUMBER:
            return Number(items[0], self.tape.numbers[items[0]])
        if kind == UNKNOWN:
            return _Unknown(items[0])
        items = [self._decoded(item) for item in items]
        return slice(*items) if kind is slice else kind(items)

    def _follow(self, note: Note) -> None:
        name = name_of(note.function)
        if note.gradient == "own" or name == "register_hook":
            raise Obstacle("sets its own gradient, with an autograd.Function or a hook")
        arguments = [self._decoded(x) for x in note.arguments]
        options = {"dim" if key == "axis" else key: self._decoded(x) for key, x in note.options}
        for first in ("input", "tensors"):
            if not arguments and first in options:
                arguments.append(options.pop(first))
        options = {k: x for k, x in options.items() if not (x is None and k in _IDLE_OPTIONS)}
        options.pop("_stacklevel", None)
        is_in_place = bool(options.pop("inplace", False)) or _is_in_place(name)
        places = places_in(note.results)
        self._made = max([self._made, *(place + 1 for place in places)])
        if "out" in options or name == "__set__":
            raise Obstacle("changes a tensor through `out=` or an attribute")

        results: Any
        if "dropout" in name and not options.get("training", options.get("train", arguments[-1])):
            results = self._labels.get(note.arguments[0][1])  # it gives its input
        elif is_random(name):
            results = self._draw(name, arguments, options, places)
        elif _reads_examples(name, arguments, options):
            results = self._compute(note, name, arguments, options)
        else:
            self._note_weight(note, name, arguments, options, is_in_place)
            return
        if results is None:
            return
        if note.gradient == "none":
            results = self._without_gradient(results, is_in_place)
        if is_in_place:
            self._overwrite(note.arguments[0][1], results)
            return
        for place, labels in zip(places, _as_list(results), strict=True):
            self._assign(place, labels, is_moved=plain_name(name) in MOVES)

    def _draw(self, name: str, arguments: list[Any], options: Any, places: list[int]) -> Tensor:
        if name in ("rand", "randn") and "generator" not in options:
            return self.elements.noise(name, self._operand(places[0]))
        if name not in DRAWS or "generator" in options:
            raise Obstacle("draws random numbers in a way that cannot be compiled")
        return DRAWS[name](self.elements, *arguments, **options)

    def _compute(self, note: Note, name: str, arguments: list[Any], options: Any) -> Any:
        plain, elements = plain_name(name), self.elements
        if note.results is None and name != "__setitem__":
            raise Obstacle("asks about a tensor in Python, as a branch on its values does")
        for x in _flattened([arguments, list(options.values())]):
            if isinstance(x, _Unknown):
                raise Obstacle(f"uses a {x.kind} as an argument")
        if plain in MOVES:
            return moves.move(elements, note.function, plain, *arguments, **options)
        if plain == "setitem":
            return moves.set_item(elements, *arguments)
        if plain == "pad":
            return moves.pad(elements, *arguments, **options)
        if plain in CONVERSIONS:
            is_truth = self.tape.tensors[note.results].dtype == torch.bool
            return elements.each(FUNCTIONS["ne"], arguments[0], 0) if is_truth else arguments[0]
        if note.function is Tensor.where:
            arguments[:2] = arguments[1::-1]
        if plain == "add" and self.tape.tensors[note.results].dtype == torch.bool:
            plain = "or"
        if plain in OPERATIONS:
            return OPERATIONS[plain](elements, *arguments, **options)
        if plain in FUNCTIONS:
            return elements.each(partial(apply_function, plain), *arguments, **options)
        raise Obstacle("uses an operation that the compiler lacks")

    def _without_gradient(self, results: Any, is_in_place: bool) -> list[Tensor]:
        if is_in_place:
            raise Obstacle("changes a tensor in place under torch.no_grad()")
        return [self.elements.each(FUNCTIONS["detach"], labels) for labels in _as_list(results)]

    def _assign(self, place: int, labels: Tensor, is_moved: bool) -> None:
        tensor, x = self.tape.tensors[place], self.tape.tensors[0]
        is_rounded = self._is_mixed and tensor.is_floating_point()
        is_usual = is_rounded or tensor.dtype in (x.dtype, torch.bool)
        if tensor.device != x.device or not (is_usual or self._holds_truth(labels, tensor)):
            raise Obstacle(f"makes a tensor of dtype {tensor.dtype} on {tensor.device}")
        if place in self._labels:  # the function returned its argument
            return
        if is_moved:  # a view of the numbers gets a view of the labels
            self._labels[place] = labels
        else:
            own = torch.empty_like(tensor, dtype=torch.int64, device="cpu")
            self._labels[place] = own.copy_(labels.reshape(self.tape.shapes[place]))

    def _holds_truth(self, labels: Tensor, tensor: Tensor) -> bool:
        """Whether it was converted from a comparison's result, which is exact in any dtype."""
        sources = [place for place, own in self._labels.items() if own is labels]
        is_exact = any(self.tape.tensors[place].dtype == torch.bool for place in sources)
        return is_exact and tensor.is_floating_point()

    # Changes in place

    def _sharing_memory(self, place: int, among: Sequence[int]) -> list[int]:
        address = _address(self.tape.tensors[place])
        return [other for other in among if _address(self.tape.tensors[other]) == address]

    def _check_change(self, place: int) -> list[int]:
        """The tensors that a change to this one reaches. They must have been made in this step."""
        reached = self._sharing_memory(place, sorted({*range(self._made), *self._outside}))
        if any(other in self._outside for other in reached):
            raise Obstacle("changes its arguments, weights or buffers in place")
        if self.sources.used.intersection(reached):
            raise Obstacle("changes a tensor in place after it has used it")
        return reached

    def _overwrite(self, place: int, labels: Tensor) -> None:
        reached, shape = self._check_change(place), self.tape.shapes[place]
        if place not in self._labels and reached == [place]:
            self._assign(place, labels.expand(shape), is_moved=False)
            return
        own = self._labels.get(place)
        address = None if own is None else _address(own)
        views = sorted(other for other, its in self._labels.items() if _address(its) == address)
        if own is None or views != reached:
            raise Obstacle("changes a tensor in place that shares its memory with another")
        own.copy_(labels.reshape(shape).clone())

    def _only_clamps(self, note: Note) -> bool:
        """A weight that is clamped before anything reads it is the same at every step."""
        operands = tensors_in((*note.arguments, *(x for _, x in note.options)))
        if not plain_name(name_of(note.function)).startswith("clamp") or len(operands) > 1:
            return False
        same = set(self._sharing_memory(operands[0], range(len(self.tape.tensors))))
        for earlier in map(Note._make, self.tape.notes[: self.tape.notes.index(note)]):
            read = tensors_in((*earlier.arguments, *(x for _, x in earlier.options)))
            if same.intersection(read) and plain_name(name_of(earlier.function)) != "detach":
                return False
        return not same.intersection(self._fillings)

    def _note_weight(
        self, note: Note, name: str, arguments: list[Any], options: Any, is_in_place: bool
    ) -> None:
        """torch has computed it. What is left is to notice a tensor with one number everywhere."""
        changes_weight = is_in_place and arguments and isinstance(arguments[0], Weight)
        if changes_weight and not self._only_clamps(note):
            for place in self._check_change(arguments[0].place):
                self._fillings.pop(place, None)
        kind = name.removeprefix("new_").removesuffix("_like")
        takes_sizes = name != "new" or all(isinstance(x, int | torch.Size) for x in arguments[1:])
        if kind in FILLINGS and takes_sizes:
            self._fillings[note.results] = FILLINGS[kind]
        elif kind == "full" and self.tape.tensors[note.results].dtype == self.tape.tensors[0].dtype:
            filling = options.get("fill_value", arguments[-1])
            if isinstance(filling, Number | int):
                self._fillings[note.results] = filling


class _Unknown:
    """An argument that is no tensor, number or plain value, such as a NumPy array."""

    def __init__(self, kind: str) -> None:
        self.kind = kind


def _is_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in _NOT_IN_PLACE)
    return name.endswith("_")


def _reads_examples(name: str, arguments: list[Any], options: dict[str, Any]) -> bool:
    """Some functions take only the shape, dtype or device of a tensor."""
    if name.endswith("_like") or name.startswith("new"):
        arguments = arguments[1:]
    elif name in CONVERSIONS or name in SHAPED_AS:
        arguments, options = arguments[:1], {}
    return any(isinstance(x, Tensor) for x in _flattened([arguments, list(options.values())]))


def _flattened(x: Any) -> list[Any]:
    if type(x) in (list, tuple):
        return [leaf for item in x for leaf in _flattened(item)]
    return [x.start, x.stop, x.step] if isinstance(x, slice) else [x]


def _as_list(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
