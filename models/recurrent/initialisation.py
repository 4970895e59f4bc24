"""Starting weights that help a recurrent layer to remember. Each changes the layer in place."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from handgrad.errors import UserError
from handgrad.models.recurrent.module import RecurrentModule


@torch.no_grad()
def orthogonal_(layer: RecurrentModule, gain: float = 1.0) -> None:
    """Make each gate's recurrent matrix orthogonal, times `gain`: its spectral radius."""
    if is_parametrized(layer):
        raise UserError("a parametrised weight is computed anew each time: initialise it first")
    for suffix in layer.suffixes:
        _, W_hh, *_ = layer.weights(suffix)
        for gate in layer.equations.gates:
            nn.init.orthogonal_(W_hh[layer.gate_rows(gate)], gain)


@torch.no_grad()
def forget_bias_(layer: RecurrentModule, value: float = 1.0) -> None:
    """Start with the forget gate (a GRU's z) at about σ(value) instead of one half."""
    for b_f, _ in _cleared_biases(layer, input_gate=None):
        b_f.fill_(value)


@torch.no_grad()
def chrono_(layer: RecurrentModule, max_steps: int) -> None:
    """Spread the units' memories from 2 to `max_steps` steps (Tallec and Ollivier, 2018)."""
    if max_steps < 2:
        raise UserError(f"chrono initialisation needs at least 2 steps, got {max_steps}")
    for b_f, b_i in _cleared_biases(layer, layer.equations.input_gate):
        b_f.uniform_(1, max_steps - 1).log_()  # f = σ(log u) forgets over 1 + u steps
        if b_i is not None:
            b_i.copy_(-b_f)  # i = 1 − f


def _cleared_biases(
    layer: RecurrentModule, input_gate: str | None
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The forget and input gates' parts of each b_ih. The two bias vectors add up, so the same
    parts of b_hh become zero.
    """
    forget_gate = layer.equations.forget_gate
    if forget_gate is None or not layer.bias:
        raise UserError(f"{layer} has no forget-gate bias to initialise")
    for suffix in layer.suffixes:
        _, _, b_ih, b_hh, _ = layer.weights(suffix)
        rows = [layer.gate_rows(gate) for gate in (forget_gate, input_gate) if gate]
        for part in rows:
            b_hh[part] = 0
        yield b_ih[rows[0]], b_ih[rows[1]] if input_gate else None
