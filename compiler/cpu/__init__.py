"""engine="compiled" on a CPU: turns tensors into a plan of addresses, and runs a loop on it."""

from array import array
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handgrad.compiler.cpu import cell, matrices, openmp
from handgrad.compiler.cpu.memory import fresh, workspace
from handgrad.compiler.cpu.plan import Layout, Sizes, layout
from handgrad.compiler.program import Programs
from handgrad.compiler.request import Operands, Outcome, Request
from handgrad.compiler.steps import Steps

_ONES = {8 * one.itemsize: one for one in (np.ones(1, np.float32), np.ones(1, np.float64))}


def forward(request: Request, operands: Operands, keep: bool) -> Outcome:
    x, initial, sizes = operands.x, operands.initial, _sizes(request, operands)
    threads = torch.get_num_threads()
    place, _ = _prepared(request.programs, sizes, threads, False, keep, False)
    records = workspace(x, place.records_size)
    output = fresh(x, sizes.rows, sizes.h_size)
    final = tuple([x.new_empty(state.shape) for state in initial])
    traced = _for_trace(request, operands)
    given, per_unit, start = _dense(operands[:6]), _dense(operands.per_unit), _dense(initial)
    tensors = (*given, records, None, None, *per_unit, *start, *final, *traced)
    _run(request, sizes, threads, False, keep, output, tensors)
    if request.recorder:
        request.recorder.forward(operands, traced)
    # The threads decide the order of the records. So their number is kept in a tensor as well:
    # activation checkpointing makes all kept tensors anew, perhaps on other threads.
    return Outcome(output, final, (records, _as_tensor(threads)))


def backward(
    request: Request,
    operands: Operands,
    kept: Sequence[Tensor],
    d_output: Tensor | None,
    d_final: Sequence[Tensor | None],
    x_needs_gradient: bool,
) -> Operands:
    x, W_ih, W_hh, b_ih, _, W_hr, per_unit, initial = operands
    if any(W is not None and W.dtype != kept[0].dtype for W in operands.flat()):
        raise RuntimeError("a weight's dtype changed between the forward and the backward pass")
    sizes, threads = _sizes(request, operands), int(kept[1])
    place, _ = _prepared(request.programs, sizes, threads, True, x_needs_gradient, False)
    if d_output is not None and d_output.stride(1) != 1:
        one_for_all = d_output.stride(0) == 0  # as the gradient of a sum is
        d_output = (
            d_output[:1].contiguous().expand_as(d_output) if one_for_all else d_output.contiguous()
        )
    dx = fresh(x, *x.shape) if x_needs_gradient else None
    flat = fresh(x, place.gradients_size)
    d_initial = tuple([x.new_empty(state.shape) for state in initial])
    incoming = _for_trace(request, operands)
    given, vectors = _dense((*operands[:6], kept[0])), _dense((*per_unit, *d_final))
    tensors = (*given, dx, flat, *vectors, *d_initial, *incoming)
    _run(request, sizes, threads, True, x_needs_gradient, d_output, tensors)
    if request.recorder:
        request.recorder.backward(incoming)

    def part(like: Tensor | None, at: int) -> Any:
        if like is None:
            return None
        return flat.as_strided(like.shape, (like.shape[1], 1) if like.dim() == 2 else (1,), at)

    return Operands(
        x if dx is None else dx,
        part(W_ih, 0),
        part(W_hh, place.dW_hh_at),
        part(b_ih, place.db_ih_at),
        part(b_ih, place.db_hh_at),
        part(W_hr, place.dW_hr_at),
        tuple([part(p, place.d_per_unit_at + k * sizes.hidden) for k, p in enumerate(per_unit)]),
        d_initial,
    )


def _dense(tensors: Sequence[Any]) -> list[Any]:
    """A kernel reads plain memory, so it must get a copy of any view that is laid out otherwise."""
    return [None if tensor is None else tensor.contiguous().resolve_neg() for tensor in tensors]


@cache
@torch.inference_mode(False)
def _as_tensor(number: int) -> Tensor:
    return torch.tensor(number, device="cpu")


def _for_trace(request: Request, operands: Operands) -> list[Any]:
    if request.recorder is None:
        return [None] * len(operands.initial)
    return [state.new_empty(len(operands.x), state.shape[1]) for state in operands.initial]


def _sizes(request: Request, operands: Operands) -> Sizes:
    (rows, inputs), (gate_rows, h_size) = operands.x.shape, operands.W_hh.shape
    hidden = gate_rows // request.programs.gates
    return Sizes(
        inputs,
        hidden,
        h_size,
        request.steps.batch,
        request.steps.count,
        rows,
        8 * operands.x.itemsize,
    )


@lru_cache(maxsize=1024)
def _prepared(
    programs: Programs, sizes: Sizes, threads: int, is_backward: bool, keep: bool, alone: bool
) -> tuple[Layout, bytes]:
    """The layout, and the start of the plan: what is the same in every call with these sizes."""
    place = layout(programs, sizes, threads if openmp.POSSIBLE else 1, is_backward, keep, alone)
    kernels = (*matrices.kernels(sizes.bits), cell.kernels(programs, sizes.bits)[is_backward])
    one = _ONES[sizes.bits].ctypes.data * 8 // sizes.bits
    return place, array("q", (*place, *kernels, *openmp.FUNCTIONS, one)).tobytes()


def _run(
    request: Request,
    sizes: Sizes,
    threads: int,
    is_backward: bool,
    keep: bool,
    output: Tensor | None,
    tensors: Sequence[Tensor | None],
) -> None:
    """`tensors` are in the order of the last fields of `Call`, and then of the first lists."""
    steps, size = request.steps, sizes.bits // 8
    addresses = [0 if tensor is None else tensor.data_ptr() // size for tensor in tensors]
    rows = (0, 0) if output is None else (output.data_ptr() // size, output.stride(0))
    for alone in (False, True):  # again alone, if OpenMP would not start a whole team
        place, start = _prepared(request.programs, sizes, threads, is_backward, keep, alone)
        team_size = place.groups * place.slices
        scratch = workspace(tensors[0], team_size * place.scratch_size)  # type: ignore[arg-type]
        plan = array("q", start)
        plan.extend((
            steps.starts_address, steps.count, scratch.data_ptr() // size, *rows, *addresses,
            *request.programs.slot_gates, *_bounds(steps, place.groups),
        ))  # fmt: skip
        plan.frombytes(bytes(8 * (place.plan_size - len(plan))))  # the signals start at zero
        openmp.run(is_backward, plan, place.alone)
        if plan[place.signals]:
            return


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
