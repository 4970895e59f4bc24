"""What an engine is given, and what it must provide, for one direction of one layer."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from handgrad.compiler.steps import Steps
from handgrad.compiler.symbol import Program
from handgrad.models.recurrent.equations import Equations


class Operands(NamedTuple):
    """Everything that has a gradient. A backward pass returns those gradients in the same form."""

    x: Tensor  # (rows, input)
    W_ih: Tensor  # (gates · hidden, input)
    W_hh: Tensor  # (gates · hidden, size of h)
    b_ih: Tensor | None  # (gates · hidden,)
    b_hh: Tensor | None
    W_hr: Tensor | None  # (size of h, hidden), the projection
    per_unit: tuple[Tensor, ...]  # (hidden,) for each of the cell's own parameters
    initial: tuple[Tensor, ...]  # (batch, size) for each state

    def flat(self) -> tuple[Any, ...]:
        return *self[:6], *self.per_unit, *self.initial

    @staticmethod
    def from_flat(flat: Sequence[Any], states: int) -> "Operands":
        return Operands._make((*flat[:6], tuple(flat[6:-states]), tuple(flat[-states:])))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Operands":
        flat = [None if tensor is None else function(tensor) for tensor in self.flat()]
        return Operands.from_flat(flat, len(self.initial))


def or_zeros(
    operands: Operands, d_output: Tensor | None, d_final: Sequence[Tensor | None]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The gradients of an engine's results, with zeros for those that the loss did not use."""
    h = operands.initial[0]
    if d_output is None:
        d_output = h.new_zeros(()).expand(len(operands.x), h.shape[1])
    pairs = zip(d_final, operands.initial, strict=True)
    return d_output, tuple(torch.zeros_like(state) if d is None else d for d, state in pairs)


class Outcome(NamedTuple):
    output: Tensor  # (rows, size of h)
    final: tuple[Tensor, ...]  # each sequence's states after its own last step
    kept: Sequence[Tensor] = ()  # for the engine's backward pass


@dataclass(frozen=True, eq=False)
class Programs:
    """What `step` and `step_backward` compute. There is one for each version of a cell."""

    forward: Program
    backward: Program | None  # if there is none, the compiler derives it


class Recorder(Protocol):
    """Where an engine reports to `trace`."""

    def forward(self, operands: Operands, states: Sequence[Tensor]) -> None:
        """Each state after every step, as (rows, size)."""

    def backward(self, incoming: Sequence[Tensor]) -> None:
        """The gradient that reached those states from outside the step that made them."""

    def watch(self, values: Sequence[Mapping[str, Tensor]]) -> None:
        """From the autograd engine: each step's results, as they are in the graph."""


class Call(NamedTuple):
    """One direction of one layer, over one batch."""

    equations: Equations
    steps: Steps
    engine: str  # the one asked for, which may be "auto"
    recorder: Recorder | None
    programs: Programs | None  # for the compiled engine
    version: Hashable  # of the cell, at the forward pass
    dtype: torch.dtype  # of the results


class Engine(Protocol):
    """A time loop with a hand-derived backward pass. Each such engine is a module."""

    def forward(self, call: Call, operands: Operands, keep: bool) -> Outcome: ...

    def backward(
        self,
        call: Call,
        operands: Operands,
        kept: Sequence[Tensor],
        d_output: Tensor | None,  # None stands for zeros
        d_final: Sequence[Tensor | None],
        x_needs_gradient: bool,
    ) -> Operands: ...
