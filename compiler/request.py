"""What a time loop is given, and what it returns, for one direction of one layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from handgrad.compiler.program import Programs
from handgrad.compiler.steps import Steps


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

    def forward(self, operands: Operands, states: Sequence[Tensor]) -> None:
        """Each state after every step, as (rows, size)."""

    def backward(self, incoming: Sequence[Tensor]) -> None:
        """The gradient that reached those states from outside the step that made them."""


class Request(NamedTuple):
    programs: Programs
    steps: Steps
    dtype: torch.dtype  # of the results; if it is half precision, the products may be too
    recorder: Recorder | None


class Outcome(NamedTuple):
    output: Tensor  # (rows, size of h)
    final: tuple[Tensor, ...]  # each sequence's states after its own last step
    kept: tuple[Tensor, ...] = ()  # for the engine's backward pass


def summed_over_time(
    operands: Operands,
    dax: Tensor,
    dah: Tensor,
    h_prev: Tensor,
    projection: tuple[Tensor, Tensor] | None,  # the projected h's gradient, and h before it
    d_per_unit: Sequence[Tensor],
    d_initial: Sequence[Tensor],
    x_needs_gradient: bool,
) -> Operands:
    """Every step used the same weights, so their gradients are sums over all rows."""
    x, W_ih, _, b_ih, *_ = operands
    return Operands(
        x=dax @ W_ih if x_needs_gradient else x,
        W_ih=dax.T @ x,
        W_hh=dah.T @ h_prev,
        b_ih=None if b_ih is None else dax.sum(0),
        b_hh=None if b_ih is None else dah.sum(0),
        W_hr=None if projection is None else projection[0].T @ projection[1],
        per_unit=tuple(rows.sum(0) for rows in d_per_unit),
        initial=tuple(d_initial),
    )
