"""engine="manual": backpropagation through time, written out.

This is the reference for the derivation in docs/derivations.md. `dv` means ∂L/∂v.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from handgrad.models.recurrent.engines.call import Call, Operands, Outcome, or_zeros
from handgrad.models.recurrent.engines.loop import joined, running, unroll, updated


def _kept_names(call: Call, operands: Operands) -> list[str]:
    """What step_backward reads, and what the products' own derivatives read."""
    products = ["h_prev"] if operands.W_hr is None else ["h_prev", "h"]
    return list(dict.fromkeys([*call.equations.remembered, *products]))


def forward(call: Call, operands: Operands, keep: bool) -> Outcome:
    outcome, results = unroll(call, operands, _kept_names(call, operands) if keep else ())
    if call.recorder:
        states = [[step[name] for name in call.equations.states] for step in results]
        call.recorder.forward(operands, joined(states))
    return outcome


def backward(
    call: Call,
    operands: Operands,
    kept: Sequence[Tensor],
    d_output: Tensor | None,
    d_final: Sequence[Tensor | None],
    x_needs_gradient: bool,
) -> Operands:
    equations, steps = call.equations, call.steps
    W_hh, W_hr, per_unit = operands.W_hh, operands.W_hr, operands.per_unit
    d_output, d_state = or_zeros(operands, d_output, d_final)
    values = dict(zip(_kept_names(call, operands), kept, strict=True))
    values_at = {name: steps.split(rows) for name, rows in values.items()}
    d_output_at = steps.split(d_output)
    incoming_at, d_arguments_at = [], []

    # A sequence's rows wait in d_state until the loop reaches its last step.
    for t in reversed(range(steps.count)):
        dh, *d_others = running(d_state, len(d_output_at[t]))
        dh = dh + d_output_at[t]  # h fed the next step, and it was this step's output
        incoming_at.append([dh, *d_others])
        if W_hr is not None:
            dh = dh @ W_hr  # back through the projection
        known = {name: rows[t] for name, rows in values_at.items()}
        known.update(zip(equations.incoming, [dh, *d_others], strict=True))
        known.update(zip(equations.parameters, per_unit, strict=True))
        d = equations.backward(known)
        dax_t = torch.cat([d[name] for name in equations.input_terms], dim=1)
        dah_t = dax_t
        if equations.separate:
            dah_t = torch.cat([d[name] for name in equations.recurrent_terms], dim=1)
        dh_prev = dah_t @ W_hh  # one more factor W_hh for each step back in time
        if "h_prev" in d:
            dh_prev = dh_prev + d["h_prev"]
        d_others = [d[s] if s in d else torch.zeros_like(dh) for s in equations.previous[1:]]
        d_state = updated(d_state, [dh_prev, *d_others])
        d_arguments_at.append([dax_t, dah_t, *(d[name] for name in equations.parameters)])

    dax, dah, *d_per_unit = joined(d_arguments_at[::-1])  # (rows, gates · hidden)
    incoming = joined(incoming_at[::-1]) if call.recorder or W_hr is not None else ()
    if call.recorder:
        call.recorder.backward(incoming)
    projection = None if W_hr is None else (incoming[0], values["h"])
    return _summed_over_time(
        operands, dax, dah, values["h_prev"], projection, d_per_unit, d_state, x_needs_gradient
    )


def _summed_over_time(
    operands: Operands,
    dax: Tensor,
    dah: Tensor,
    h_prev: Tensor,
    projection: tuple[Tensor, Tensor] | None,  # the projected h's gradient, and h before it
    d_per_unit: Sequence[Tensor],
    d_initial: Sequence[Tensor],
    x_needs_gradient: bool,
) -> Operands:
    """Every step used the same weights, so their gradients are sums over all rows."""
    x, W_ih, _, b_ih, *_ = operands
    return Operands(
        x=dax @ W_ih if x_needs_gradient else x,
        W_ih=dax.T @ x,
        W_hh=dah.T @ h_prev,
        b_ih=None if b_ih is None else dax.sum(0),
        b_hh=None if b_ih is None else dah.sum(0),
        W_hr=None if projection is None else projection[0].T @ projection[1],
        per_unit=tuple(rows.sum(0) for rows in d_per_unit),
        initial=tuple(d_initial),
    )
