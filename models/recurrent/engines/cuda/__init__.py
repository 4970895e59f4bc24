"""engine="compiled" on CUDA. Products over all steps are torch's; the time loop is Triton's.

Products take the job's dtype, which may be half precision. States are always float32.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from handgrad.models.recurrent.engines.cuda.launch import Launch, through_time
from handgrad.models.recurrent.engines.job import Job, Operands, Outcome, or_zeros
from handgrad.models.recurrent.engines.manual import summed_over_time


def forward(job: Job, operands: Operands, keep: bool) -> Outcome:
    low, steps = _in_product_dtype(job, operands), job.steps
    ax = linear(low.x, low.W_ih, low.b_ih)
    loop = partial(_forward_loop, job, keep)
    records, projected = through_time(
        job, False, keep, loop, low.W_hh, low.W_hr, ax, _vectors(operands), *operands.initial
    )
    states = list(records[: len(operands.initial), steps.batch :])
    if projected is not None:
        states[0] = projected
    if job.recorder:
        job.recorder.forward(job, operands, states)
    kept = (records,) if projected is None else (records, projected)
    return Outcome(states[0].clone(), tuple(map(steps.last, states)), kept)


def _forward_loop(
    job: Job, keep: bool, launch: Launch, persistent: bool,
    W_hh: Tensor, W_hr: Tensor | None, ax: Tensor, vectors: Tensor, *initial: Tensor,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    assert job.programs is not None
    steps, hidden = job.steps, len(W_hh) // len(job.equations.gates)
    fields = len(initial) + keep * len(job.programs.kept)
    records = vectors.new_empty(fields, steps.batch + len(ax), hidden)
    for field, state in enumerate(initial):
        records[field, : steps.batch, : state.shape[1]] = state
    if persistent:
        launch(ax, None, W_hh, vectors, records, None, first=0, last=steps.count)
        return records, None

    h, operand = initial[0].to(job.dtype), ax.new_empty(steps.batch, hidden)
    projected = []
    for t, count in enumerate(steps.batch_sizes.tolist()):
        launch(ax, linear(h[:count], W_hh), W_hh, vectors, records, operand, first=t, last=t + 1)
        h = operand
        if W_hr is not None:
            h = linear(operand[:count], W_hr)
            projected.append(h)
    return records, torch.cat(projected).float() if projected else None


def backward(
    job: Job,
    operands: Operands,
    kept: Sequence[Tensor],
    d_output: Tensor | None,
    d_final: Sequence[Tensor | None],
    x_needs_gradient: bool,
) -> Operands:
    low, steps, records = _in_product_dtype(job, operands), job.steps, kept[0].contiguous()
    d_output, d_last = or_zeros(operands, d_output, d_final)
    dax, dah, d_per_unit, dh_rows, incoming, *d_initial = through_time(
        job, True, True, partial(_backward_loop, job),
        low.W_hh, low.W_hr, _vectors(operands), records, d_output.contiguous(), *d_last,
    )  # fmt: skip
    if job.recorder:
        first, *others = incoming[:, steps.batch :]
        job.recorder.backward([first if dh_rows is None else dh_rows, *others])
    unprojected = records[0, steps.batch :]
    h_prev = steps.previous(unprojected if dh_rows is None else kept[1], operands.initial[0])
    projection = None if dh_rows is None else (dh_rows.to(job.dtype), unprojected.to(job.dtype))
    gradients = summed_over_time(
        low, dax, dax if dah is None else dah, h_prev.to(job.dtype), projection,
        d_per_unit.unbind(1), d_initial, x_needs_gradient,
    )  # fmt: skip
    return gradients.map(Tensor.float)


def _backward_loop(
    job: Job, launch: Launch, persistent: bool,
    W_hh: Tensor, W_hr: Tensor | None, vectors: Tensor, records: Tensor, d_output: Tensor,
    *d_final: Tensor,
) -> tuple[Any, ...]:  # fmt: skip
    steps, rows, hidden = job.steps, len(d_output), records.shape[2]
    dax = W_hh.new_empty(rows, len(W_hh))
    dah = torch.empty_like(dax) if job.equations.separate else None
    d_per_unit = records.new_empty(rows, len(job.equations.parameters), hidden)
    incoming = torch.empty_like(records[: len(d_final)]) if job.recorder else None
    # A projected h has another size, so its gradient stays outside the kernel.
    dh = d_final[0].clone()
    d_state = torch.stack([dh if W_hr is None else torch.zeros_like(d_final[1]), *d_final[1:]])
    shared = W_hh, vectors, records, d_state, dax, dah, d_per_unit, incoming
    if persistent:
        launch(d_output, None, *shared, first=0, last=steps.count)
        return dax, dah, d_per_unit, None, incoming, *d_state

    product, dh_rows = W_hh.new_zeros(steps.batch, hidden), []
    d_output_at, dah_at = steps.split(d_output), steps.split(dax if dah is None else dah)
    for t in reversed(range(steps.count)):
        count = len(dah_at[t])
        if W_hr is None:
            launch(d_output, product, *shared, first=t, last=t + 1)
            torch.mm(dah_at[t], W_hh, out=product[:count])
        else:
            dh_rows.append(dh[:count] + d_output_at[t])
            launch(None, dh_rows[-1].to(job.dtype) @ W_hr, *shared, first=t, last=t + 1)
            dh[:count] = dah_at[t] @ W_hh
    if W_hr is None:
        return dax, dah, d_per_unit, None, incoming, d_state[0] + product, *d_state[1:]
    return dax, dah, d_per_unit, torch.cat(dh_rows[::-1]), incoming, dh, *d_state[1:]


def _in_product_dtype(job: Job, operands: Operands) -> Operands:
    for_products = operands._replace(per_unit=(), initial=operands.initial[:1])
    return for_products.map(lambda tensor: tensor.detach().to(job.dtype).contiguous().resolve_neg())


def _vectors(operands: Operands) -> Tensor:
    b_hh = operands.W_hh.new_zeros(len(operands.W_hh)) if operands.b_hh is None else operands.b_hh
    return torch.cat([b_hh, *operands.per_unit])
