"""The CPU back end: hands the tensors' addresses and a plan to the time loop."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from handgrad.compiler.cpu import matrices, openmp, rows, team
from handgrad.compiler.cpu.memory import fresh, workspace
from handgrad.compiler.cpu.plan import Planner
from handgrad.compiler.cpu.tables import THREAD_INTEGERS, Call, Functions
from handgrad.compiler.derivatives import Wanted
from handgrad.compiler.request import Arrays, Request, Results
from handgrad.compiler.schedule import Pass, Schedule
from handgrad.compiler.steps import Steps


def is_ready(call: Callable[[], tuple[Request, Arrays]]) -> bool:
    return True


def forward(request: Request, arrays: Arrays, keep: bool) -> Results:
    schedule, steps, like = request.schedule, request.steps, arrays.states[0]
    shapes, threads = schedule.step.shapes, torch.get_num_threads() if openmp.POSSIBLE else 1
    plan = _plan(schedule, schedule.forward, steps, like.itemsize, threads, keep, False)
    record_rows = steps.batch + steps.rows
    if not keep:
        record_rows = plan.team.groups * (plan.team.sequences + plan.team.chunk)
    records = workspace(like, record_rows * plan.record_size)
    outputs = [fresh(like, steps.rows, width) for width in shapes.outputs]
    final = [like.new_empty(steps.batch, width) for width in shapes.states]
    traced = _for_trace(request, like)
    tensors = [*_dense(arrays.states), *final, *traced, *outputs]
    if not _run(request, plan, arrays, tensors, records):
        plan = _plan(schedule, schedule.forward, steps, like.itemsize, threads, keep, True)
        _run(request, plan, arrays, tensors, records)
    # The threads decide the order of the records. So their number is kept in a tensor as well:
    # activation checkpointing makes all kept tensors anew, perhaps on other threads.
    return Results(outputs, final, (records, _as_tensor(threads)), traced)


def backward(
    request: Request,
    arrays: Arrays,
    kept: Sequence[Tensor],
    d_outputs: Sequence[Tensor | None],
    d_final: Sequence[Tensor | None],
    wanted: Wanted,
) -> tuple[Arrays, Sequence[Tensor]]:
    schedule, steps, records, threads = request.schedule, request.steps, kept[0], int(kept[1])
    if any(tensor.dtype != records.dtype for tensor in arrays.flat()):
        raise RuntimeError("a weight's dtype changed between the forward and the backward pass")
    stages, shapes = schedule.backward(wanted), schedule.step.shapes
    d_inputs: list[Tensor | None] = [None] * len(shapes.inputs)
    for number, width in stages.result_widths.items():
        d_inputs[number] = fresh(records, steps.rows, shapes.inputs[number])
        if width < shapes.inputs[number]:  # the step does not read all its columns
            d_inputs[number].zero_()  # type: ignore[union-attr]
    d_initial = [records.new_empty(steps.batch, width) for width in shapes.states]
    incoming = _for_trace(request, records)
    tensors = [*_dense(d_final), *d_initial, *incoming, *d_inputs]
    d_outputs = [None if d is None else _with_dense_rows(d) for d in d_outputs]

    for alone in (False, True):
        plan = _plan(schedule, stages, steps, records.itemsize, threads, True, alone)
        gradients = fresh(records, plan.gradients_size)
        if _run(request, plan, arrays, tensors, records.contiguous(), gradients, d_outputs):
            break

    starts, count = plan.gradient_starts, len(shapes.matrices)
    d_matrices = [
        gradients.as_strided(shape, (shape[1], 1), starts[k])
        if k in stages.computed_matrices
        else None
        for k, shape in enumerate(shapes.matrices)
    ]
    d_vectors = [
        gradients.as_strided((size,), (1,), starts[count + k])
        if k in stages.computed_vectors
        else None
        for k, size in enumerate(shapes.vectors)
    ]
    return Arrays(d_inputs, d_matrices, d_vectors, d_initial), incoming


def _dense(tensors: Sequence[Any]) -> list[Any]:
    """A kernel reads plain memory, so it must get a copy of any view that is laid out otherwise."""
    return [None if tensor is None else tensor.contiguous().resolve_neg() for tensor in tensors]


def _with_dense_rows(d: Tensor) -> Tensor:
    if d.stride(1) == 1:
        return d
    one_for_all = d.stride(0) == 0  # as the gradient of a sum is
    return d[:1].contiguous().expand_as(d) if one_for_all else d.contiguous()


@cache
@torch.inference_mode(False)
def _as_tensor(number: int) -> Tensor:
    return torch.tensor(number, device="cpu")


def _for_trace(request: Request, like: Tensor) -> list[Any]:
    widths = request.schedule.step.shapes.states
    if not request.is_traced:
        return [None] * len(widths)
    return [like.new_empty(request.steps.rows, width) for width in widths]


@lru_cache(maxsize=64)
def _plan(
    schedule: Schedule,
    stages: Pass,
    steps: Steps,
    itemsize: int,
    threads: int,
    keeps: bool,
    alone: bool,
) -> Planner:
    sharing = team.sharing(schedule, steps, itemsize, threads, stages.is_backward, alone)
    return _plan_for_team(schedule, stages, sharing, itemsize, keeps)


@lru_cache(maxsize=1024)
def _plan_for_team(
    schedule: Schedule, stages: Pass, sharing: team.Sharing, itemsize: int, keeps: bool
) -> Planner:
    bits, programs = 8 * itemsize, tuple(map(rows.RowProgram.of, stages.row_stages))
    announce = None if stages.is_backward else f"a cell's float{bits} equations"
    kernels = *matrices.kernels(bits), rows.kernel(programs, bits, announce)
    functions = Functions(*kernels, *openmp.FUNCTIONS)
    return Planner(stages, schedule.step.shapes, sharing, functions, itemsize, keeps)


def _run(
    request: Request,
    plan: Planner,
    arrays: Arrays,
    tensors: Sequence[Tensor | None],
    records: Tensor,
    gradients: Tensor | None = None,
    d_outputs: Sequence[Tensor | None] = (),
) -> bool:
    """`tensors` are those from `states_in` to `results` in `plan.Numbering`.

    The result is False if OpenMP would not start a whole team, and so nothing was done.
    """
    size, (groups, slices, alone, _, _) = records.itemsize, plan.team
    scratch = workspace(records, groups * slices * plan.scratch.size)
    shares = None
    if gradients is not None:
        shares = workspace(records, (groups - 1) * plan.gradients_size) if groups > 1 else gradients
        if plan.adds:
            gradients.zero_()
            shares.zero_()

    def addresses(tensors: Sequence[Tensor | None]) -> list[int]:
        return [0 if tensor is None else tensor.data_ptr() // size for tensor in tensors]

    weights = _dense([*arrays.inputs, *arrays.matrices, *arrays.vectors])
    numbers = array("f" if size == 4 else "d", request.numbers)
    listed = [*addresses(weights), numbers.buffer_info()[0] // size]
    listed += addresses([*tensors, *d_outputs])
    strides = plan.strides + [0 if d is None else d.stride(0) for d in d_outputs]
    lists = [array("q", items) for items in (team.bounds(request.steps, groups), listed, strides)]
    signals = array("q", bytes(8 * THREAD_INTEGERS * groups * slices))
    call = Call(
        plan.address,
        request.steps.count,
        request.steps.starts_address,
        *[integers.buffer_info()[0] for integers in (*lists, signals)],
        *addresses([scratch, records, gradients, shares]),
    )
    openmp.run(array("q", call), alone)
    return bool(signals[0])
