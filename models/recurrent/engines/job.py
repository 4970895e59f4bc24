"""What an engine is given: one direction of one layer, over one batch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from handgrad.models.recurrent.engines.program import Programs
from handgrad.models.recurrent.equations import Equations
from handgrad.models.recurrent.steps import Steps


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


class Recorder(Protocol):
    """Where an engine reports to `trace`."""

    def watch(self, job: "Job", values: Sequence[Mapping[str, Tensor]]) -> None:
        """From the autograd engine: each step's results, as they are in the graph."""

    def forward(self, job: "Job", operands: Operands, states: Sequence[Tensor]) -> None:
        """From the other engines: each state after every step, as (rows, size)."""

    def backward(self, incoming: Sequence[Tensor]) -> None:
        """And the gradient that reached those states from outside the step that made them."""


class Job(NamedTuple):
    equations: Equations
    steps: Steps
    engine: str  # the one asked for, which may be "auto"
    recorder: Recorder | None
    programs: Programs | None  # for a compiled engine
    version: Hashable  # of the cell, at the forward pass
    dtype: torch.dtype  # of the results; if it is half precision, the products may be too


class Outcome(NamedTuple):
    output: Tensor  # (rows, size of h)
    final: tuple[Tensor, ...]  # each sequence's states after its own last step
    kept: tuple[Tensor, ...] = ()  # for the engine's backward pass


class Engine(Protocol):
    """A time loop with a hand-derived backward pass. Each such engine is a module."""

    def forward(self, job: Job, operands: Operands, keep: bool) -> Outcome: ...

    def backward(
        self,
        job: Job,
        operands: Operands,
        kept: Sequence[Tensor],
        d_output: Tensor | None,  # None stands for zeros
        d_final: Sequence[Tensor | None],
        x_needs_gradient: bool,
    ) -> Operands: ...
