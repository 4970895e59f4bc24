"""Turns what an engine reports into every gate, state and total gradient of a run through time."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from handgrad.compiler.own_graph import own_graph
from handgrad.compiler.steps import Steps
from handgrad.models.recurrent.engines.call import Operands
from handgrad.models.recurrent.equations import Equations
from handgrad.private_apis.torch_autograd import NO_BACKWARD_PASS, current_backward_pass

Listener = Callable[[str, "Recording"], None]
LISTENERS: dict[nn.Module, list[Listener]] = {}
"""For each module being traced, who wants its recordings. They get the weights' suffix too."""


class Recording:
    """One direction of one layer, in one call. Tensors come out as (time, batch, size)."""

    def __init__(self, module: nn.Module, suffix: str, steps: Steps) -> None:
        self.steps, self._suffix, self._listeners = steps, suffix, list(LISTENERS[module])
        self.states: Sequence[str] = ()  # which of the values are states, and which are gates
        self.gates: Sequence[str] = ()
        self._pass = NO_BACKWARD_PASS  # the backward pass that the gradients are from
        self._totals: dict[tuple[int, int], Tensor] = {}  # by the state's place, and the step
        self._incoming: list[Tensor] = []

    def watch(self, values: Sequence[Mapping[str, Tensor]]) -> None:
        for t, step in enumerate(values):
            self.watch_states(t, [step[name] for name in self.states])
        self.keep(values)

    def watch_states(self, t: int, states: Sequence[Tensor]) -> None:
        """Under autograd, the gradient of a state in the graph is already the total."""
        for place, state in enumerate(states):
            if state.requires_grad:
                state.register_hook(partial(self._receive, place, t))

    def keep(self, values: Sequence[Mapping[str, Tensor]]) -> None:
        self._values = {
            name: torch.cat([step[name].detach() for step in values]) for name in values[0]
        }
        self._start()

    def _receive(self, place: int, t: int, total: Tensor | None) -> None:
        self._notice_backward()
        if total is not None:
            self._totals[place, t] = total.detach()

    def _start(self) -> None:
        # Activation checkpointing repeats a call during backward. That counts only if it is the
        # one that then gets the gradients.
        if current_backward_pass() == NO_BACKWARD_PASS:
            self._publish()

    def _notice_backward(self) -> None:
        if self._pass != current_backward_pass():
            self._pass, self._totals, self._incoming = current_backward_pass(), {}, []
            self._publish()

    def _publish(self) -> None:
        while self._listeners:
            self._listeners.pop()(self._suffix, self)

    def values(self) -> dict[str, Tensor]:
        return {name: self._arrange(rows) for name, rows in self._values.items()}

    def grads(self) -> dict[str, Tensor]:
        if self._pass == NO_BACKWARD_PASS:
            return {}
        states = {name: self._values[name] for name in self.states if name in self._values}
        if self._incoming:  # add the paths inside a step, such as from c to h
            rows = list(states.values())
            found = torch.autograd.grad(rows, rows, self._incoming, retain_graph=True)
            totals = dict(zip(states, found, strict=True))
        else:
            totals = {name: torch.zeros_like(rows) for name, rows in states.items()}
            pieces = {name: self.steps.split(rows) for name, rows in totals.items()}
            names = dict(enumerate(self.states))
            for (place, t), total in self._totals.items():
                if names.get(place) in pieces:
                    pieces[names[place]][t].copy_(total)
        return {name: self._arrange(rows) for name, rows in totals.items()}

    def _arrange(self, rows: Tensor) -> Tensor:
        rows = rows.detach()
        return self.steps.pad(
            self.steps.reverse(rows) if self._suffix.endswith("reverse") else rows
        )


class EquationsRecording(Recording):
    """A hand-derived engine reports only the states, and the gradients that reach them."""

    def __init__(self, module: nn.Module, suffix: str, steps: Steps, equations: Equations) -> None:
        super().__init__(module, suffix, steps)
        self._equations, self.states, self.gates = equations, equations.states, equations.gates

    def forward(self, operands: Operands, states: Sequence[Tensor]) -> None:
        """Given every previous state, one call of `step` on all rows recovers the gates."""
        equations = self._equations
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
        self._start()

    def backward(self, incoming: Sequence[Tensor]) -> None:
        self._notice_backward()
        self._incoming = [gradient.detach() for gradient in incoming]


def _copy(tensor: Tensor) -> Tensor:
    """Safe from later optimizer steps, and usable in a graph even if made in inference mode."""
    return tensor.detach().clone()
