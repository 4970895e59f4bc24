"""The time loop in plain Python. The `autograd` and `manual` engines both run it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from handgrad.models.recurrent.engines.job import Job, Operands, Outcome


def unroll(
    job: Job, operands: Operands, keep: Sequence[str] = (), probes: Sequence[Tensor] = ()
) -> Outcome:
    """Run every step, and keep the named values for all rows.

    `probes` are zeros added to the states. Their gradient is the one that `trace` needs.
    """
    equations, steps = job.equations, job.steps
    x, W_ih, W_hh, b_ih, b_hh, W_hr, per_unit, state = operands
    probes_at = [steps.split(probe) for probe in probes]
    outputs, history, kept = [], [], []

    ax = linear(x, W_ih, b_ih)  # (rows, gates · hidden): it needs no state, so all steps at once
    for t, ax_t in enumerate(steps.split(ax)):
        previous = running(state, len(ax_t))
        ah_t = linear(previous[0], W_hh, b_hh)  # (batch, gates · hidden)
        known = equations.split_gates(ax_t, ah_t)
        known.update(zip(equations.previous, previous, strict=True))
        known.update(zip(equations.parameters, per_unit, strict=True))
        known.update(equations.forward(known))
        new = [known[name] for name in equations.states]
        if W_hr is not None:
            new[0] = linear(new[0], W_hr)
        if probes:
            new = [value + probe[t] for value, probe in zip(new, probes_at, strict=True)]
        state = updated(state, new)
        outputs.append(new[0])
        kept.append([known[name] for name in keep])
        if job.recorder:
            history.append(new)

    if job.recorder:
        job.recorder.forward(job, operands, joined(history))
    return Outcome(torch.cat(outputs), state, joined(kept))


def running(state: Sequence[Tensor], count: int) -> list[Tensor]:
    """The rows of the `count` sequences that have not ended."""
    return [rows if len(rows) == count else rows[:count] for rows in state]


def updated(state: Sequence[Tensor], new: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """New rows for the running sequences. Those that have ended keep theirs."""
    return tuple(
        rows if len(rows) == len(old) else torch.cat([rows, old[len(rows) :]])
        for old, rows in zip(state, new, strict=True)
    )


def joined(by_step: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    """From several tensors at each step, the same several for all rows."""
    return tuple(torch.cat(pieces) for pieces in zip(*by_step, strict=True))
