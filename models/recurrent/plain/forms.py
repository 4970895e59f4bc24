"""How a plain cell is called, what it returns, and where its first state comes from.

All three are found by trying them. Whatever the trials do to the cell is undone.
"""

import inspect
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from enum import Enum, auto
from io import StringIO
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from handgrad.compiler.reading.surroundings import Surroundings
from handgrad.errors import UserError
from handgrad.models.recurrent.plain.nested import first_leaf, leaves, mapped, outline, tensors

# What `forward` may return. The last two are tried only if neither of the first two fits.
RETURNS = ("state", "output, state", "output, *state", "state, output")
MOST_STATES = 8  # that are tried, for a cell that starts from zeros
SIZE_NAMES = ("hidden_size", "hidden_dim", "hidden_features", "state_size")
# These say None, but mean zeros. Starting from zeros lets their first step be compiled too.
_STARTS_FROM_ZEROS = (nn.RNNCell.forward, nn.GRUCell.forward, nn.LSTMCell.forward)

Start = Callable[
    [nn.Module, Tensor], Any
]  # makes a first state, given the cell and the first input


class Form(NamedTuple):
    returns: str
    is_spread: bool  # forward(x, y, z), and not forward(x, (y, z))
    start: Start

    def arguments(self, cell: nn.Module, x: Tensor, state: Any) -> tuple[Any, ...]:
        if not self.is_spread:
            return x, state
        return (x, *[None] * (len(_required(cell)) - 1)) if state is None else (x, *state)

    def split(self, result: Any) -> tuple[Any, Any]:
        """The output and the new state."""
        if self.returns == "state":
            return first_leaf(result), result
        if not isinstance(result, tuple | list) or (len(result) > 2) != ("*" in self.returns):
            raise ValueError(f"it does not return ({self.returns})")
        if self.returns == "output, *state":
            return result[0], tuple(result[1:])
        first, second = result
        return (first, second) if self.returns == "output, state" else (second, first)


class _Zeros(tuple[Tensor, ...]):
    """Also stands in for a named tuple, whose class is known once the cell has returned one."""

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[0]


def _none(cell: nn.Module, x: Tensor) -> None:
    return None


def _zeros_like(example: Any) -> Start:
    def start(cell: nn.Module, x: Tensor) -> Any:
        like = x if x.is_floating_point() else next(cell.parameters())
        return mapped(lambda state: like.new_zeros(x.shape[0], state.shape[1]), example)

    return start


class Match(Enum):
    """How closely the state that a cell returns must match the one that it was given."""

    SHAPES = auto()  # for zeros, whose shapes were only guessed
    OUTLINE = auto()
    ANY = auto()  # a state may grow, or start with None in it


def find_form(cell: nn.Module, x: Tensor, given: Start | None, returns: str | None) -> Form:
    """`x` is the first step's input, and `given` makes the state that the caller chose, if any."""
    failures: list[Exception] = []
    for starts, match in _trials(cell, given):
        for choices in [[returns]] if returns else [RETURNS[:2], RETURNS[2:]]:
            forms = [
                Form(r, spread, s) for s in starts for r in choices for spread in (False, True)
            ]
            fitting = _fitting(cell, x, forms, match, failures)
            if len(fitting) > 1:  # `state[1]` can be a tensor's second row, unless there is none
                fitting = _fitting(cell, x[:1], fitting, match, []) or fitting
            if len(fitting) == 1:
                # The caller's state is not kept, since it may hold a whole graph.
                return fitting[0]._replace(start=_none) if given else fitting[0]
            if fitting:
                options = list(dict.fromkeys(f'returns="{form.returns}"' for form in fitting))
                advice = " or ".join(options) if len(options) > 1 else "an initial_state function"
                raise UserError(
                    f"{type(cell).__name__} can be called in more than one way: "
                    f"give Recurrent {advice}"
                )
    raise _cannot_call(cell, x, given is not None, failures) from None


def _init_state(cell: Any, x: Tensor) -> Any:
    return cell.init_state(x)


def _trials(cell: nn.Module, given: Start | None) -> list[tuple[list[Start], Match]]:
    """The sources of a first state, best first."""
    if given:
        return [([given], Match.OUTLINE), ([given], Match.ANY)]
    nothing: list[Start] = [_none] if _may_start_from_none(cell) else []
    if callable(getattr(cell, "init_state", None)):  # zeros would overrule what it does
        method: list[Start] = [_init_state]
        return [(method, Match.OUTLINE), (method, Match.ANY), (nothing, Match.OUTLINE)]
    zeros = []
    sizes = [size for name in SIZE_NAMES if isinstance(size := getattr(cell, name, None), int)]
    if sizes:
        one = torch.empty(0, sizes[0], device="meta")
        examples = [one, *(_Zeros([one] * count) for count in range(1, MOST_STATES + 1))]
        zeros = [_zeros_like(example) for example in examples]
    return [(nothing, Match.OUTLINE), (zeros, Match.SHAPES), (nothing, Match.ANY)]


def _may_start_from_none(cell: Any) -> bool:
    if isinstance(cell, torch.jit.ScriptModule):  # a None that it does not expect spoils it
        return "Optional" in str(_script_arguments(cell)[-1].type)
    return type(cell).forward not in _STARTS_FROM_ZEROS


def _fitting(
    cell: nn.Module, x: Tensor, forms: list[Form], match: Match, failures: list[Exception]
) -> list[Form]:
    fitting = []
    for form in forms:
        with Surroundings(cell).undoing(), redirect_stdout(StringIO()):
            try:
                state = _two_steps(cell, x.clone(), form, match)
            except Exception as error:  # the cell's own code, called in the wrong way
                failures.append(error)
                continue
        if state is not None:
            example = mapped(lambda tensor: tensor.detach().to("meta"), state)
            fitting.append(
                form._replace(start=_zeros_like(example)) if match == Match.SHAPES else form
            )
    return fitting


def _two_steps(cell: nn.Module, x: Tensor, form: Form, match: Match) -> Any:
    """The state after two steps, or None if the results do not fit the form."""
    state = mapped(Tensor.clone, form.start(cell, x))
    for _ in range(2):
        if form.is_spread and state is not None and not _has_parts(state):
            return None
        result = cell(*form.arguments(cell, x, state))
        try:
            output, new = form.split(result)
        except ValueError:
            return None
        has_rows = all(isinstance(y, Tensor) and y.shape[:1] == x.shape[:1] for y in leaves(output))
        if not (has_rows and tensors(new)):
            return None
        if match != Match.ANY and state is not None and outline(new) != outline(state):
            return None
        if match == Match.SHAPES and [s.shape for s in tensors(new)] != [
            s.shape for s in tensors(state)
        ]:
            return None
        if form.is_spread and len(set(map(id, leaves(new)))) < len(leaves(new)):
            return None  # forward(x, h, time) -> (h, h) has one state, and an argument that we lack
        state = new
    return state


def _has_parts(state: Any) -> bool:
    return isinstance(state, tuple | list) and len(state) > 1


def _script_arguments(cell: Any) -> list[Any]:
    return cell.forward.schema.arguments[1:]  # without self


def _required(cell: nn.Module) -> list[str]:
    if isinstance(cell, torch.jit.ScriptModule):
        return [a.name for a in _script_arguments(cell) if not a.has_default_value()]
    parameters = inspect.signature(cell.forward).parameters.values()
    return [
        p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]


def _cannot_call(
    cell: nn.Module, x: Tensor, has_state: bool, failures: list[Exception]
) -> UserError:
    def progress(error: Exception) -> list[int]:
        """The line that each function had come to. The best trial came furthest."""
        return [frame.lineno or 0 for frame in traceback.extract_tb(error.__traceback__)][2:]

    message = f"{type(cell).__name__} cannot be run on a step of shape {tuple(x.shape)}"
    # That a cell cannot start from None says little, if there was another start to try.
    telling = [error for error in failures if "NoneType" not in str(error)] or failures
    furthest = max(telling, key=progress, default=None)
    if furthest and any(
        f.name == "_init_state" for f in traceback.extract_tb(furthest.__traceback__)
    ):
        return UserError(
            f"{type(cell).__name__}.init_state must take the first step's input, and fails on it "
            f"with {type(furthest).__name__}: give Recurrent an initial_state function instead"
        )
    if len(_required(cell)) > 2:
        arguments = ", ".join(_required(cell)[1:])
        message += f": its arguments {arguments} must all be states, which it returns in that order"
    elif furthest is None or not progress(furthest):
        message += ": forward(x, state) must return the new state, or (output, state)"
    else:
        message += f": {type(furthest).__name__}: {furthest}".splitlines()[0]
    if not has_state and not hasattr(cell, "init_state"):
        message += ". If its first state is not zeros of `hidden_size`, give it init_state(x)"
    return UserError(message)
