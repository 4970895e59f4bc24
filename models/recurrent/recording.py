"""Turns what an engine reports into every gate, state and total gradient of a run through time.

Engines report only the states and the gradients that reach them. Given each step's previous
state, all the steps are independent, so one call of `step` on all rows recovers the gates.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from handgrad.models.recurrent.engines.guard import own_graph
from handgrad.models.recurrent.engines.job import Job, Operands


class Recording:
    """One direction of one layer, in one call. Tensors are (time, batch, size)."""

    def __init__(self, reverse: bool) -> None:
        self._reverse = reverse
        self._incoming: list[Tensor] = []

    def forward(self, job: Job, operands: Operands, states: Sequence[Tensor]) -> None:
        equations, self.steps = job.equations, job.steps
        with own_graph():
            x, W_ih, W_hh, b_ih, b_hh, W_hr, per_unit, initial = operands.map(_copy)
            previous = list(map(self.steps.previous, map(_copy, states), initial))
            ax = linear(x, W_ih, b_ih).requires_grad_()
            known = equations.split_gates(ax, linear(previous[0], W_hh, b_hh))
            known.update(zip(equations.previous, previous, strict=True))
            known.update(zip(equations.parameters, per_unit, strict=True))
            self._values = equations.forward(known)
            if W_hr is not None:
                self._values["h"] = linear(self._values["h"], W_hr)
        self._states = {name: self._values[name] for name in equations.states}

    def backward(self, incoming: Sequence[Tensor]) -> None:
        self._incoming = [gradient.detach() for gradient in incoming]

    def values(self) -> dict[str, Tensor]:
        return {name: self._arrange(rows) for name, rows in self._values.items()}

    def grads(self) -> dict[str, Tensor]:
        """Add the paths inside a step, such as from c to h, to what came from outside it."""
        if not self._incoming:
            return {}
        states = list(self._states.values())
        totals = torch.autograd.grad(states, states, self._incoming, retain_graph=True)
        return dict(zip(self._states, map(self._arrange, totals), strict=True))

    def _arrange(self, rows: Tensor) -> Tensor:
        rows = rows.detach()
        return self.steps.pad(self.steps.reverse(rows) if self._reverse else rows)


def _copy(tensor: Tensor) -> Tensor:
    """Safe from later optimizer steps, and usable in a graph even if made in inference mode."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


LISTENERS: dict[nn.Module, list[Callable[[str, Recording], None]]] = {}
"""For each module being traced, who wants its recordings. They get the weights' suffix too."""


def recorder(module: nn.Module, suffix: str) -> Recording | None:
    if module not in LISTENERS:
        return None
    recording = Recording(reverse=suffix.endswith("_reverse"))
    for listener in LISTENERS[module]:
        listener(suffix, recording)
    return recording
