"""Cells as people write them, and the plain loop that is their oracle."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


def loop(cell, x, state, call=lambda cell, x_t, state: cell(x_t, state)):
    """For a cell that returns (output, state)."""
    outputs = []
    for x_t in x:
        output, state = call(cell, x_t, state)
        outputs.append(output)
    return torch.stack(outputs), state


class Formula(nn.Module):
    """h = formula(self, a, h), where a = W x + U h. It has some spare weights to use."""

    def __init__(self, formula, inputs=3, hidden=8):
        super().__init__()
        self.formula, self.hidden_size = formula, hidden
        self.ih, self.hh = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden)
        self.v = nn.Parameter(torch.randn(hidden) / 2)
        self.M = nn.Parameter(torch.randn(hidden, hidden) / hidden)

    def forward(self, x, h):
        h = self.formula(self, self.ih(x) + self.hh(h), h)
        return h, h


class Normalised(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden_size = hidden
        self.both = nn.Linear(inputs + hidden, 3 * hidden)
        self.norm, self.norm_c = nn.LayerNorm(3 * hidden), nn.RMSNorm(hidden, eps=1e-4)

    def forward(self, x, state):
        h, c = state
        a_f, a_g, a_o = self.norm(self.both(torch.cat([x, h], 1))).chunk(3, 1)
        f = a_f.sigmoid()
        c = torch.lerp(a_g.tanh(), c, f)
        h = a_o.sigmoid() * self.norm_c(c)
        return h, (h, c)


class TwoProducts(nn.Module):
    """The second product needs the first, and the output has a product of its own."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden_size = hidden
        self.first = nn.Linear(inputs, 5)
        self.gate, self.new = nn.Linear(5 + hidden, hidden), nn.Linear(5 + hidden, hidden)
        self.out = nn.Linear(hidden, 6)

    def forward(self, x, h):
        x = self.first(x).tanh()
        r = self.gate(torch.cat([h, x], 1)).sigmoid()
        h = 0.7 * h + self.new(torch.cat([x, r * h], 1)).tanh()
        return self.out(h).tanh() * r[:, :1], h


class Heads(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden_size, self.ih = hidden, nn.Linear(inputs, 2 * hidden)
        self.R = nn.Parameter(torch.randn(2, hidden // 2, hidden) / hidden)

    def forward(self, x, h):
        a = torch.einsum("bhi,hio->bho", h.unflatten(1, (2, -1)), self.R)
        a = a.unflatten(2, (2, -1)).transpose(1, 2).flatten(1) + self.ih(x)
        gate, new = a.chunk(2, -1)
        h = gate.softmax(-1) * h + F.softplus(new) - 0.5
        return h, h


class NoProductInLoop(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.hidden_size, self.ih = hidden, nn.Linear(inputs, hidden)
        self.decay = nn.Parameter(torch.randn(hidden))

    def forward(self, x, h):
        h = self.decay.sigmoid() * h + F.gelu(self.ih(x))
        return h, h


class Pair(NamedTuple):
    y: torch.Tensor
    z: torch.Tensor


class Oscillator(nn.Module):
    def __init__(self, inputs, hidden, dt=0.3):
        super().__init__()
        self.hidden_size, self.dt = hidden, dt
        self.force = nn.Linear(inputs + 2 * hidden, hidden)

    def forward(self, x, state):
        z = state.z + self.dt * (self.force(torch.cat([x, *state], 1)).tanh() - state.y)
        y = state.y + self.dt * z
        return y, Pair(y, z)


KINDS = [Normalised, TwoProducts, Heads, NoProductInLoop, Oscillator]

# One formula for each way of writing an operation that can be compiled.
FORMULAS = {
    "activations": lambda m, a, h: F.elu(a) + F.selu(-a) + F.mish(a) - F.celu(a, 0.5) + F.silu(a),
    "hard": lambda m, a, h: F.hardtanh(2 * a) + F.hardsigmoid(4 * a) - F.hardswish(a) + F.relu6(a),
    "smooth": lambda m, a, h: F.gelu(a) - F.gelu(a, approximate="tanh") + F.softsign(a) + a.erf(),
    "soft": lambda m, a, h: F.softplus(a, 2) + F.logsigmoid(a) + F.tanhshrink(a) + F.softshrink(a),
    "leaky": lambda m, a, h: F.leaky_relu(a, 0.2) + F.prelu(a, m.v) - F.threshold(a, 0.1, 0.3),
    "waves": lambda m, a, h: a.sin() * torch.cos(h) + (a / 4).sinh() - (a / 4).cosh().log(),
    "logs": lambda m, a, h: torch.log1p(a.square()) + torch.expm1(-a.abs()) + (2 + a * a).rsqrt(),
    "powers": lambda m, a, h: (
        (1 + a * a) ** -1.3 + 2 ** a.tanh() + a.sigmoid() ** m.v - a.tanh() ** 3
    ),
    "extremes": lambda m, a, h: torch.max(a, h) - torch.minimum(a, m.v) / 2 + a.clamp(-0.2, 0.3),
    "ties": lambda m, a, h: torch.maximum(a, a * 1) - torch.relu(h - h) + (h - h).abs(),
    "where": lambda m, a, h: torch.where((a > 0) & ~(h > 0.2), a, -h).masked_fill(a < -0.5, 0.1),
    "method where": lambda m, a, h: a.where(a > h, 0.5 * h) * (a > -0.3).to(a.dtype),
    "fused": lambda m, a, h: torch.addcmul(a, h, m.v, value=0.5).add(h, alpha=-0.3).tanh(),
    "detach": lambda m, a, h: a.tanh() + (a.sign() - a.tanh()).detach() / 4 + h.data / 2,
    "floor": lambda m, a, h: (3 * a) % 1 + (3 * a).floor() / 9,
    "sums": lambda m, a, h: (a - a.mean(1, keepdim=True)) / (1 + h.square().sum(-1)[:, None]),
    "deviation": lambda m, a, h: a / (1 + a.std(1, keepdim=True) + h.var(dim=1, keepdim=True)),
    "norms": lambda m, a, h: F.normalize(a, dim=1) * (1 + h.norm(dim=1, keepdim=True)).reciprocal(),
    "softmax": lambda m, a, h: a.softmax(1) + a.log_softmax(-1) / 9 + a.logsumexp(1, True) / 9,
    "short softmax": lambda m, a, h: (torch.stack([a, h], 1).softmax(1) * a[:, None]).sum(1),
    "groups": lambda m, a, h: F.group_norm(a, 2, m.v, m.v.flip(0)),
    "head norm": lambda m, a, h: F.layer_norm(a.view(-1, 2, 4), [4], m.v[:4]).flatten(1),
    "glu": lambda m, a, h: F.glu(torch.cat([a, h], 1)),
    "cumsum": lambda m, a, h: a.softmax(1).cumsum(1) * h + a.tanh(),
    "roll": lambda m, a, h: (a + h.roll(1, 1)).tanh(),
    "flip": lambda m, a, h: a.flip(1).tanh() + torch.cat([h[:, 4:], h[:, :4]], 1) / 2,
    "interleaved": lambda m, a, h: torch.stack([a[:, ::2].tanh(), a[:, 1::2].sigmoid()], 2).flatten(
        1
    ),
    "index": lambda m, a, h: a[:, torch.tensor([3, 3, 0, 7, 1, 2, 6, 5])].tanh(),
    "repeat": lambda m, a, h: a[:, :2].sigmoid().repeat_interleave(4, 1) * a.tanh(),
    "pad": lambda m, a, h: a.tanh() + F.pad(h[:, 4:], (0, 4), value=0.25),
    "transposed": lambda m, a, h: (m.M @ a.T).T.tanh() + torch.mm(h, m.M.t()),
    "addmm": lambda m, a, h: torch.addmm(m.v.expand(len(a), -1), a.tanh(), m.M),
    "masked weights": lambda m, a, h: F.linear(a, (m.M - m.M.T).tril().clamp(-0.1, 0.1)).tanh(),
    "same weights twice": lambda m, a, h: m.hh(m.hh(a).tanh()).tanh() + m.M[0] * m.M[:, 1],
    "vector product": lambda m, a, h: (a @ m.v).sigmoid().unsqueeze(1) * a.tanh(),
    "example product": lambda m, a, h: a.tanh() * torch.bmm(a[:, None], h[:, :, None])[:, 0].cos(),
    "constants": lambda m, a, h: torch.ones_like(a) - a.new_full(a.shape, 0.3) * a.tanh(),
    "bias column": lambda m, a, h: torch.cat([a[:, 1:], a.new_ones(len(a), 1)], 1).tanh() @ m.M,
    "in place": lambda m, a, h: F.relu(a.mul_(0.5).add_(h), inplace=True).tanh(),
    "unused": lambda m, a, h: h.new_zeros(h.shape) + m.v,
}
