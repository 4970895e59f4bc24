"""The contract between a cell's equations and the engines that run them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from handgrad.errors import UserError, unknown


@dataclass(frozen=True, eq=False)
class Equations:
    """One time step of a cell, without its matrix products, which the driver does.

    Both functions get their arguments by name. `step` may ask for

    - `a_<gate>`: a gate's pre-activation, W_ih x + b_ih + W_hh h_prev + b_hh;
    - `ax_<gate>` and `ah_<gate>`: the two halves of that sum, for a gate in `separate`;
    - `<state>_prev`: a state, one step earlier;
    - any of `parameters`: learned vectors with one number for each unit.

    `step_backward` may ask for any argument or result of `step`, and for `d<state>`: the gradient
    that reaches a new state from outside this step. It returns a gradient for each of `step`'s
    arguments, in order, one row per example.
    """

    step: Callable[..., Any]
    step_backward: Callable[..., Any] | None = None
    _: KW_ONLY
    gates: Sequence[str]  # in the order of their rows in the weights
    returns: Sequence[str]  # the names of step's results, the new states among them
    states: Sequence[str] = ("h",)  # h comes first: it is the output, and W_hh multiplies it
    separate: Sequence[str] = ()
    parameters: Sequence[str] = ()
    forget_gate: str | None = None  # the gates that forget-bias and chrono initialisation set
    input_gate: str | None = None
    guarded: bool = True  # whether step_backward must agree with autograd before it is used

    def __post_init__(self) -> None:
        if tuple(self.states[:1]) != ("h",) or not set(self.states) <= set(self.returns):
            raise UserError("states must start with 'h', and `returns` must name every state")
        for gate in (*self.separate, self.forget_gate, self.input_gate):
            if gate is not None and gate not in self.gates:
                raise unknown("gate", gate, self.gates)
        pre_activations = [*self.input_terms, *self.recurrent_terms]
        offered = dict.fromkeys([*pre_activations, *self.previous, *self.parameters])
        for name in self.arguments:
            if name not in offered:
                raise unknown("argument of step", name, offered)
        for name in (*pre_activations, *self.parameters):
            if name not in self.arguments:
                raise UserError(f"step must take {name}, which the cell declares")
        offered = dict.fromkeys([*self.incoming, *self.returns, *self.arguments])
        for name in self.backward_arguments:
            if name not in offered:
                raise unknown("argument of step_backward", name, offered)

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.step).parameters)

    @cached_property
    def backward_arguments(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.step_backward).parameters) if self.step_backward else ()

    @cached_property
    def input_terms(self) -> tuple[str, ...]:
        """For each gate, the argument of `step` that W_ih x + b_ih goes into."""
        return tuple(f"ax_{gate}" if gate in self.separate else f"a_{gate}" for gate in self.gates)

    @cached_property
    def recurrent_terms(self) -> tuple[str, ...]:
        """For each gate, the argument of `step` that W_hh h_prev + b_hh goes into."""
        return tuple(f"ah_{gate}" if gate in self.separate else f"a_{gate}" for gate in self.gates)

    @cached_property
    def previous(self) -> tuple[str, ...]:
        return tuple(f"{state}_prev" for state in self.states)

    @cached_property
    def incoming(self) -> tuple[str, ...]:
        return tuple(f"d{state}" for state in self.states)

    @cached_property
    def remembered(self) -> tuple[str, ...]:
        """The values of each step that `step_backward` reads, so the forward pass must keep."""
        given = (*self.incoming, *self.parameters)
        return tuple(name for name in self.backward_arguments if name not in given)

    def forward(self, known: Mapping[str, Any]) -> dict[str, Any]:
        """Call `step`, and name its results."""
        results = self.step(*[known[name] for name in self.arguments])
        return _named("step", results, self.returns)

    def backward(self, known: Mapping[str, Any]) -> dict[str, Any]:
        """Call `step_backward`, and name each gradient after its argument of `step`."""
        assert self.step_backward is not None
        results = self.step_backward(*[known[name] for name in self.backward_arguments])
        return _named("step_backward", results, self.arguments)

    def split_gates(self, ax: Tensor, ah: Tensor) -> dict[str, Tensor]:
        """Name the pre-activations, given both products (rows, gates · hidden)."""
        count = len(self.gates)
        named = dict(zip(self.input_terms, ax.chunk(count, 1), strict=True))
        for name, term in zip(self.recurrent_terms, ah.chunk(count, 1), strict=True):
            named[name] = named[name] + term if name in named else term
        return named


def _named(function: str, results: Any, names: Sequence[str]) -> dict[str, Any]:
    results = results if isinstance(results, tuple) else (results,)
    if len(results) != len(names):
        raise UserError(
            f"{function} returned {len(results)} values, but must return one for each of "
            f"{', '.join(names)}"
        )
    return dict(zip(names, results, strict=True))
