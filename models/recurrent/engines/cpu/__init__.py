"""engine="compiled" on a CPU: turns tensors into a plan of addresses, and runs a time loop on it."""

from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handgrad.models.recurrent.engines.cpu import cell, matrices, team
from handgrad.models.recurrent.engines.cpu.machine import empty
from handgrad.models.recurrent.engines.cpu.plan import Call, Layout, Sizes, layout
from handgrad.models.recurrent.engines.cpu.thread import SIGNAL_GAP
from handgrad.models.recurrent.engines.job import Job, Operands, Outcome
from handgrad.models.recurrent.engines.program import Programs
from handgrad.models.recurrent.steps import Steps


def forward(job: Job, operands: Operands, keep: bool) -> Outcome:
    keep = keep or job.recorder is not None
    x, batch = operands.x, job.steps.batch
    place = _layout(job, operands, 1, False, keep)
    records = empty(batch + (len(x) if keep else batch), place.record, like=x)
    output = empty(len(x), place.h_size, like=x)
    final = tuple(x.new_empty(state.shape) for state in operands.initial)
    _run(job, operands, False, keep, records, operands.initial, final, output)
    if job.recorder:
        states = [
            records[batch:, at * place.field :][:, : place.hidden] for at in range(len(final))
        ]
        job.recorder.forward(job, operands, [output, *states[1:]])
    return Outcome(output, final, (records,))


def backward(
    job: Job,
    operands: Operands,
    kept: Sequence[Tensor],
    d_output: Tensor,
    d_final: Sequence[Tensor],
    x_needs_gradient: bool,
) -> Operands:
    x, W_ih, W_hh, b_ih, _, W_hr, per_unit, initial = operands
    place = _layout(job, operands, 1, True, x_needs_gradient)
    if d_output.stride(0) == 0:  # one row for all, as the gradient of a sum is
        d_output = d_output[:1].contiguous().expand_as(d_output)
    elif d_output.stride(1) != 1:
        d_output = d_output.contiguous()
    dx = empty(*x.shape, like=x) if x_needs_gradient else None
    flat = empty(place.gradients_size, like=x)
    d_initial = tuple(x.new_empty(state.shape) for state in initial)
    incoming = [x.new_empty(len(x), state.shape[1]) for state in initial] if job.recorder else []
    records = kept[0].contiguous()
    _run(
        job,
        operands,
        True,
        x_needs_gradient,
        records,
        d_final,
        d_initial,
        d_output,
        dx,
        flat,
        incoming,
    )
    if job.recorder:
        job.recorder.backward(incoming)

    def part(like: Tensor | None, at: int) -> Any:
        return (
            None
            if like is None
            else flat.as_strided(like.shape, (like.shape[-1], 1)[-like.dim() :], at)
        )

    return Operands(
        x if dx is None else dx,
        part(W_ih, 0),
        part(W_hh, place.dW_hh_at),
        part(b_ih, place.db_ih_at),
        part(b_ih, place.db_hh_at),
        part(W_hr, place.dW_hr_at),
        tuple(part(p, place.d_per_unit_at + k * place.hidden) for k, p in enumerate(per_unit)),
        d_initial,
    )


def _layout(job: Job, operands: Operands, threads: int, is_backward: bool, keep: bool) -> Layout:
    assert job.programs is not None
    rows, inputs = operands.x.shape
    gate_rows, h_size = operands.W_hh.shape
    hidden, bits = gate_rows // len(job.equations.gates), 8 * operands.x.itemsize
    return layout(
        job.programs,
        Sizes(inputs, hidden, h_size, job.steps.batch, rows, bits),
        threads,
        is_backward,
        keep,
    )


def _run(
    job: Job,
    operands: Operands,
    is_backward: bool,
    keep: bool,
    records: Tensor,
    state_in: Sequence[Tensor],
    state_out: Sequence[Tensor],
    output: Tensor,
    dx: Tensor | None = None,
    gradients: Tensor | None = None,
    incoming: Sequence[Tensor] = (),
) -> None:
    size, steps = operands.x.itemsize, job.steps
    alive: list[Any] = []  # whatever the plan points to must outlive the loop

    def address(tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        alive.append(tensor.contiguous())
        return alive[-1].data_ptr() // size

    def integers(values: Any) -> int:
        alive.append(array("q", values))
        return alive[-1].buffer_info()[0]

    matrix_kernels, cell_kernels, one, slot_gates = _kernels(job.programs, operands.x.dtype)
    for threads in (team.threads(), 1):  # again alone, if OpenMP would not start a whole team
        place = _layout(job, operands, threads, is_backward, keep)
        team_size = place.groups * place.slices
        signals = array("q", bytes(8 * SIGNAL_GAP * team_size))
        call = Call._make((
            *matrix_kernels, cell_kernels[is_backward], address(one), integers(slot_gates),
            integers(steps.starts.tobytes()), integers(_bounds(steps, place.groups)),
            integers(map(address, operands.per_unit)),
            integers(map(address, state_in)), integers(map(address, state_out)),
            integers(map(address, incoming)) if incoming else 0,
            signals.buffer_info()[0], *team.FUNCTIONS, steps.count, keep or is_backward,
            *map(address, operands[:6]), address(records),
            address(empty(team_size * place.scratch_size, like=records)),
            output.data_ptr() // size,
            output.stride(0),
            address(dx), address(gradients),
        ))  # fmt: skip
        team.run(is_backward, array("q", place + call), team_size)
        if signals[0]:
            return


@cache
def _kernels(programs: Programs, dtype: torch.dtype) -> tuple[Any, ...]:
    bits, one = 8 * dtype.itemsize, torch.ones(1, dtype=dtype, device="cpu")
    return matrices.kernels(bits), cell.kernels(programs, bits), one, programs.slot_gates


def _bounds(steps: Steps, groups: int) -> list[int]:
    """Each group's first sequence, so that all have about as many rows, and at least one."""
    if steps.equal or groups == 1:
        return [steps.batch * group // groups for group in range(groups + 1)]
    rows = np.cumsum(steps.lengths)
    even = np.searchsorted(rows, rows[-1] * np.arange(1, groups) / groups) + 1
    bounds = [0]
    for later_groups, bound in zip(range(groups - 1, 0, -1), even.tolist(), strict=True):
        bounds.append(min(max(bound, bounds[-1] + 1), steps.batch - later_groups))
    return [*bounds, steps.batch]
