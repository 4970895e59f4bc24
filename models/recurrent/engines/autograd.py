"""engine="autograd": PyTorch records the Python loop and differentiates it."""

from typing import Any

import torch
from torch import Tensor

from handgrad.models.recurrent.engines.job import Job, Operands, Outcome, Recorder
from handgrad.models.recurrent.engines.loop import unroll


def run(job: Job, operands: Operands) -> Outcome:
    if job.recorder is None:
        return unroll(job, operands)
    shapes = [(len(operands.x), state.shape[1]) for state in operands.initial]
    return unroll(job, operands, probes=_Probes.apply(job.recorder, shapes, *operands.flat()))


class _Probes(torch.autograd.Function):
    """Zeros that report their gradient. They count as depending on every operand, so that
    autograd visits them whichever gradient is asked for.
    """

    @staticmethod
    def forward(
        ctx: Any, recorder: Recorder, shapes: list[tuple[int, int]], *operands: Any
    ) -> tuple[Tensor, ...]:
        ctx.recorder = recorder
        return tuple(operands[0].new_zeros(shape) for shape in shapes)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[None, ...]:
        ctx.recorder.backward(incoming)
        return (None,) * len(ctx.needs_input_grad)
