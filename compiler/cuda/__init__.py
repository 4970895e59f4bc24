"""engine="compiled" on CUDA. Products over all steps are torch's; the time loop is Triton's.

Products take the request's dtype, which may be half precision. States are always float32.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from handgrad.compiler.cuda.launch import Launch, through_time
from handgrad.compiler.request import Operands, Outcome, Request, or_zeros, summed_over_time


def forward(request: Request, operands: Operands, keep: bool) -> Outcome:
    low, steps = _in_product_dtype(request, operands), request.steps
    ax = linear(low.x, low.W_ih, low.b_ih)
    loop = partial(_forward_loop, request, keep)
    records, projected = through_time(
        request, False, keep, loop, low.W_hh, low.W_hr, ax, _vectors(operands), *operands.initial
    )
    states = list(records[: len(operands.initial), steps.batch :])
    if projected is not None:
        states[0] = projected
    if request.recorder:
        request.recorder.forward(operands, states)
    kept = (records,) if projected is None else (records, projected)
    return Outcome(states[0].clone(), tuple(map(steps.last, states)), kept)


def _forward_loop(
    request: Request, keep: bool, launch: Launch, persistent: bool,
    W_hh: Tensor, W_hr: Tensor | None, ax: Tensor, vectors: Tensor, *initial: Tensor,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    steps, hidden = request.steps, len(W_hh) // request.programs.gates
    fields = len(initial) + keep * len(request.programs.kept)
    records = vectors.new_empty(fields, steps.batch + len(ax), hidden)
    for field, state in enumerate(initial):
        records[field, : steps.batch, : state.shape[1]] = state
    if persistent:
        launch(ax, None, W_hh, vectors, records, None, first=0, last=steps.count)
        return records, None

    h, operand = initial[0].to(request.dtype), ax.new_empty(steps.batch, hidden)
    projected = []
    for t, count in enumerate(steps.batch_sizes.tolist()):
        launch(ax, linear(h[:count], W_hh), W_hh, vectors, records, operand, first=t, last=t + 1)
        h = operand
        if W_hr is not None:
            h = linear(operand[:count], W_hr)
            projected.append(h)
    return records, torch.cat(projected).float() if projected else None


def backward(
    request: Request,
    operands: Operands,
    kept: Sequence[Tensor],
    d_output: Tensor | None,
    d_final: Sequence[Tensor | None],
    x_needs_gradient: bool,
) -> Operands:
    low, steps, records = _in_product_dtype(request, operands), request.steps, kept[0].contiguous()
    d_output, d_last = or_zeros(operands, d_output, d_final)
    dax, dah, d_per_unit, dh_rows, incoming, *d_initial = through_time(
        request, True, True, partial(_backward_loop, request),
        low.W_hh, low.W_hr, _vectors(operands), records, d_output.contiguous(), *d_last,
    )  # fmt: skip
    if request.recorder:
        first, *others = incoming[:, steps.batch :]
        request.recorder.backward([first if dh_rows is None else dh_rows, *others])
    unprojected = records[0, steps.batch :]
    h_prev = steps.previous(unprojected if dh_rows is None else kept[1], operands.initial[0])
    projection = (
        None if dh_rows is None else (dh_rows.to(request.dtype), unprojected.to(request.dtype))
    )
    gradients = summed_over_time(
        low, dax, dax if dah is None else dah, h_prev.to(request.dtype), projection,
        d_per_unit.unbind(1), d_initial, x_needs_gradient,
    )  # fmt: skip
    return gradients.map(Tensor.float)


def _backward_loop(
    request: Request, launch: Launch, persistent: bool,
    W_hh: Tensor, W_hr: Tensor | None, vectors: Tensor, records: Tensor, d_output: Tensor,
    *d_final: Tensor,
) -> tuple[Any, ...]:  # fmt: skip
    steps, rows, hidden = request.steps, len(d_output), records.shape[2]
    dax = W_hh.new_empty(rows, len(W_hh))
    dah = torch.empty_like(dax) if request.programs.has_separate_gates else None
    d_per_unit = records.new_empty(rows, len(request.programs.parameters), hidden)
    incoming = torch.empty_like(records[: len(d_final)]) if request.recorder else None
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
            launch(None, dh_rows[-1].to(request.dtype) @ W_hr, *shared, first=t, last=t + 1)
            dh[:count] = dah_at[t] @ W_hh
    if W_hr is None:
        return dax, dah, d_per_unit, None, incoming, d_state[0] + product, *d_state[1:]
    return dax, dah, d_per_unit, torch.cat(dh_rows[::-1]), incoming, dh, *d_state[1:]


def _in_product_dtype(request: Request, operands: Operands) -> Operands:
    for_products = operands._replace(per_unit=(), initial=operands.initial[:1])
    return for_products.map(
        lambda tensor: tensor.detach().to(request.dtype).contiguous().resolve_neg()
    )


def _vectors(operands: Operands) -> Tensor:
    b_hh = operands.W_hh.new_zeros(len(operands.W_hh)) if operands.b_hh is None else operands.b_hh
    return torch.cat([b_hh, *operands.per_unit])
