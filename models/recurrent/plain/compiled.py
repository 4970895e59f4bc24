"""Runs a plain cell's kernels, and presents them to autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from handgrad.compiler import back_ends, reference
from handgrad.compiler.derivatives import Wanted
from handgrad.compiler.graph import Obstacle
from handgrad.compiler.reading import Reading
from handgrad.compiler.reading.tape import Tape
from handgrad.compiler.request import Arrays, Request
from handgrad.compiler.steps import Steps
from handgrad.models.hand_derived import (
    HandDerived,
    Kept,
    backward_needs_autograd,
    double_backward_error,
    gradients_by_autograd,
)
from handgrad.models.recurrent.engines.bridge import autocasting, without_autocast
from handgrad.models.recurrent.plain.noted_step import NotedStep


def run(
    reading: Reading,
    step: NotedStep[Tape],
    x: Tensor,
    states: Sequence[Tensor],
    steps: Steps,
    may_fall_back: bool,
) -> list[Tensor]:
    """The outputs for all rows, and the final states, shaped and typed as the step's own."""
    tape, dtype = step.tape, x.dtype
    if dtype != torch.float64 and autocasting(x.device):
        dtype = torch.get_autocast_dtype(x.device.type)
    request = Request(reading.schedule, tuple(tape.numbers), steps, dtype)
    with without_autocast(x.device):
        rows = _flat(x) if x.dtype == torch.float64 else _flat(x).float()
        arrays = reading.arrays(tape, rows, list(map(_flat, states)), steps)
        back_end, flat = back_ends.back_end(x.device.type), arrays.flat()
        if not back_end.is_ready(lambda: (request, arrays)):
            raise Obstacle(f"cannot be compiled {back_ends.NOT_READY}")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in flat):
            results = HandDerived.apply(_Kernels(request, may_fall_back), *flat)
        else:
            outputs, final, *_ = back_end.forward(request, arrays, False)
            results = *outputs, *final
    return list(map(_like, results, step.results))


def _like(rows: Tensor, own: Tensor) -> Tensor:
    rows = rows if own.dim() == 2 else rows.view(-1, *own.shape[1:])
    return rows if rows.dtype == own.dtype else rows.to(own.dtype)


def _flat(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(len(x), -1)


class _Kernels(NamedTuple):
    """One compiled call, as a `Derivation`. Its inputs are the flattened arrays."""

    request: Request
    may_fall_back: bool

    def run_forward(self, inputs: Sequence[Any]) -> tuple[tuple[Tensor, ...], Kept]:
        arrays = Arrays.from_flat(inputs, self.request.schedule.step.shapes)
        back_end = back_ends.back_end(inputs[0].device.type)
        outputs, final, kept, _ = back_end.forward(self.request, arrays, True)
        return (*outputs, *final), Kept((*inputs, *kept))

    def run_backward(
        self, d_outputs: Sequence[Tensor | None], kept: Kept, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        shapes, count = self.request.schedule.step.shapes, len(needed)
        saved: Sequence[Any] = kept.tensors
        device = saved[0].device
        d = [None if d is None else d.resolve_neg() for d in d_outputs]
        with without_autocast(device):
            if backward_needs_autograd(d_outputs):
                if not self.may_fall_back:
                    raise double_backward_error("compiled")
                return gradients_by_autograd(self._again, saved[:count], d, needed)
            needs, outputs = Arrays.from_flat(needed, shapes), len(shapes.outputs)
            wanted = Wanted(_true_places(needs.inputs), _true_places(needs.matrices))
            arrays = Arrays.from_flat(saved[:count], shapes)
            gradients, _ = back_ends.back_end(device.type).backward(
                self.request, arrays, saved[count:], d[:outputs], d[outputs:], wanted
            )
        return gradients.flat()

    def _again(self, inputs: Sequence[Any]) -> list[Tensor]:
        arrays = Arrays.from_flat(inputs, self.request.schedule.step.shapes)
        outputs, final, *_ = reference.run(self.request, arrays)
        return [*outputs, *final]


def _true_places(flags: Sequence[bool]) -> frozenset[int]:
    return frozenset([place for place, flag in enumerate(flags) if flag])
