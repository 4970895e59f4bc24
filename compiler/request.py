"""What a back end is given, and what it returns, for one direction of one layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from handgrad.compiler.derivatives import Wanted
from handgrad.compiler.graph import Shapes
from handgrad.compiler.schedule import Schedule
from handgrad.compiler.steps import Steps


class Arrays(NamedTuple):
    """The tensors that a step's leaves and products refer to, or their gradients.

    A gradient is None if it was not wanted, or if the step does not depend on that tensor.
    """

    inputs: Sequence[Any]  # (rows, width)
    matrices: Sequence[Any]  # (outputs, inputs)
    vectors: Sequence[Any]  # (size,)
    states: Sequence[Any]  # (batch, width), before the first step

    def flat(self) -> tuple[Any, ...]:
        return *self.inputs, *self.matrices, *self.vectors, *self.states

    @staticmethod
    def from_flat(flat: Sequence[Any], shapes: Shapes) -> "Arrays":
        matrices_at = len(shapes.inputs)
        vectors_at = matrices_at + len(shapes.matrices)
        states_at = vectors_at + len(shapes.vectors)
        return Arrays(
            flat[:matrices_at],
            flat[matrices_at:vectors_at],
            flat[vectors_at:states_at],
            flat[states_at:],
        )


class Request(NamedTuple):
    schedule: Schedule
    numbers: tuple[float, ...]
    steps: Steps
    dtype: torch.dtype  # if it is half precision, the products may be too
    is_traced: bool = False  # whether to report every step's states, and their gradients


class Results(NamedTuple):
    outputs: Sequence[Tensor]  # (rows, width)
    final: Sequence[Tensor]  # each sequence's states after its own last step
    kept: Sequence[Tensor] = ()  # for the backward pass
    traced: Sequence[Tensor] = ()  # each state after every step, (rows, width)


class BackEnd(Protocol):
    """Each back end is a module with these functions."""

    def is_ready(self, call: Callable[[], tuple[Request, Arrays]]) -> bool:
        """Whether it has kernels that can be trusted. It looks at the call only if it must."""

    def forward(self, request: Request, arrays: Arrays, keep: bool) -> Results: ...

    def backward(
        self,
        request: Request,
        arrays: Arrays,
        kept: Sequence[Tensor],
        d_outputs: Sequence[Tensor | None],  # None stands for zeros
        d_final: Sequence[Tensor | None],
        wanted: Wanted,
    ) -> tuple[Arrays, Sequence[Tensor]]:
        """The gradients and, if traced, what reached each step's states from the next step."""
