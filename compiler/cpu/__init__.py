"""The CPU back end: makes room for the results, and runs the time loop on them."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from handgrad.compiler.cpu import openmp
from handgrad.compiler.cpu.job import job_for
from handgrad.compiler.cpu.memory import fresh, workspace
from handgrad.compiler.derivatives import Wanted
from handgrad.compiler.request import Arrays, Request, Results


def is_ready(call: Callable[[], tuple[Request, Arrays]]) -> bool:
    return True


def forward(request: Request, arrays: Arrays, keep: bool) -> Results:
    schedule, steps, like = request.schedule, request.steps, arrays.states[0]
    shapes, threads = schedule.step.shapes, torch.get_num_threads() if openmp.POSSIBLE else 1
    outputs = [fresh(like, steps.rows, width) for width in shapes.outputs]
    final = [like.new_empty(steps.batch, width) for width in shapes.states]
    traced = _for_trace(request, like)
    given, made = arrays.flat(), [*final, *traced, *outputs]
    for alone in (False, True):  # again alone, if OpenMP would not start a whole team
        job = job_for(schedule, schedule.forward, steps, like.itemsize, threads, keep, alone, ())
        records = workspace(like, job.records_size)
        if job.run(given, made, request.numbers, records):
            break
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
    weights = [*arrays.inputs, *arrays.matrices, *arrays.vectors]
    if {tensor.dtype for tensor in weights} != {records.dtype}:
        raise RuntimeError("a weight's dtype changed between the forward and the backward pass")
    stages, shapes = schedule.backward(wanted), schedule.step.shapes
    d_inputs: list[Any] = [None] * len(shapes.inputs)
    for number, width in stages.result_widths.items():
        d_inputs[number] = fresh(records, steps.rows, shapes.inputs[number])
        if width < shapes.inputs[number]:  # the step does not read all its columns
            d_inputs[number].zero_()
    d_initial = [records.new_empty(steps.batch, width) for width in shapes.states]
    incoming = _for_trace(request, records)
    d_outputs = [None if d is None else _with_dense_rows(d) for d in d_outputs]
    strides = tuple([0 if d is None else d.stride(0) for d in d_outputs])
    given, made = [*weights, *d_final], [*d_initial, *incoming, *d_inputs, *d_outputs]
    for alone in (False, True):
        job = job_for(schedule, stages, steps, records.itemsize, threads, True, alone, strides)
        gradients = fresh(records, job.plan.gradients_size)
        if job.run(given, made, request.numbers, records.contiguous(), gradients):
            break
    views = [
        None if view is None else gradients.as_strided(*view) for view in job.plan.gradient_views
    ]
    count = len(shapes.matrices)
    return Arrays(d_inputs, views[:count], views[count:], d_initial), incoming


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
