"""What an engine is given, and what it must provide."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from handgrad.compiler.program import Programs
from handgrad.compiler.request import Operands, Outcome, Recorder
from handgrad.compiler.steps import Steps
from handgrad.models.recurrent.equations import Equations


class GraphRecorder(Recorder, Protocol):
    def watch(self, values: Sequence[Mapping[str, Tensor]]) -> None:
        """From the autograd engine: each step's results, as they are in the graph."""


class Call(NamedTuple):
    """One direction of one layer, over one batch."""

    equations: Equations
    steps: Steps
    engine: str  # the one asked for, which may be "auto"
    recorder: GraphRecorder | None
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
