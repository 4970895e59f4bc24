"""The time loop in plain Python. The `autograd` and `manual` engines both run it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from handgrad.models.recurrent.engines.call import Call, Operands, Outcome


def unroll(
    call: Call, operands: Operands, keep: Sequence[str] = ()
) -> tuple[Outcome, list[dict[str, Tensor]]]:
    """Run every step, and keep the named values for all rows. Also returns each step's results."""
    equations, steps = call.equations, call.steps
    x, W_ih, W_hh, b_ih, b_hh, W_hr, per_unit, state = operands
    outputs, kept, results = [], [], []

    ax = linear(x, W_ih, b_ih)  # (rows, gates · hidden): it needs no state, so all steps at once
    for ax_t in steps.split(ax):
        previous = running(state, len(ax_t))
        ah_t = linear(previous[0], W_hh, b_hh)  # (batch, gates · hidden)
        known = equations.split_gates(ax_t, ah_t)
        known.update(zip(equations.previous, previous, strict=True))
        known.update(zip(equations.parameters, per_unit, strict=True))
        new = equations.forward(known)
        kept.append([new[name] if name in new else known[name] for name in keep])
        if W_hr is not None:
            new["h"] = linear(new["h"], W_hr)
        state = updated(state, [new[name] for name in equations.states])
        outputs.append(new["h"])
        if call.recorder:
            results.append(new)

    return Outcome(torch.cat(outputs), state, joined(kept)), results


def by_autograd(call: Call, operands: Operands) -> Outcome:
    """engine="autograd": PyTorch records the loop and differentiates it."""
    outcome, results = unroll(call, operands)
    if call.recorder:
        call.recorder.watch(results)
    return outcome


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
