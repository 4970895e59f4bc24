"""Random cells, compiled, against their own Python loop."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from handgrad.compiler import cpu
from handgrad.compiler.cpu import job, team
from handgrad.models import Recurrent
from support import leaf, tensors, weighted_sum

UNARY = [torch.tanh, torch.sigmoid, F.softplus, F.silu, F.elu, F.relu, torch.sin, torch.neg]
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: a / (1 + b * b)]
ALONG_ROWS = [
    lambda a: a.softmax(1),
    lambda a: F.layer_norm(a, a.shape[1:], eps=0.1),
    lambda a: a * a.mean(1, keepdim=True),
    lambda a: a * a[:, -1:],
    lambda a: a.roll(1, 1),
    lambda a: a.flip(1),
    lambda a: torch.cat([a[:, 1:], a[:, :1] / 2], 1),
]


class RandomCell(nn.Module):
    """A list of instructions, each of which adds one or more tensors of `hidden` columns."""

    def __init__(self, chance, inputs, hidden):
        super().__init__()
        self.hidden_size, self.states = hidden, chance.randint(1, 3)
        self.linears, self.vectors = nn.ModuleList(), nn.ParameterList()
        self.first = nn.Linear(inputs, hidden)
        self.instructions, count = [], 1 + self.states
        mixes_columns = chance.random() < 0.5
        for _ in range(chance.randint(2, 12)):
            kind = chance.choice(["product"] * 3 + ["unary", "binary", "binary", "vector", "other"])
            operands = [chance.randrange(count) for _ in range(chance.randint(1, 2))]
            pieces, detail = 1, None
            if kind == "product":
                pieces, detail = chance.randint(1, 3), (len(self.linears), chance.random() < 0.3)
                size = len(operands) * hidden + detail[1] * inputs
                self.linears.append(nn.Linear(size, pieces * hidden, bias=chance.random() < 0.7))
            elif kind == "vector":
                detail = len(self.vectors)
                self.vectors.append(
                    torch.randn(chance.choice([1, hidden]) if mixes_columns else hidden)
                )
            elif kind == "other":
                detail = chance.choice(ALONG_ROWS if mixes_columns else [torch.detach, torch.clone])
            else:
                detail = chance.choice(UNARY if kind == "unary" else BINARY)
            self.instructions.append((kind, operands, detail))
            count += pieces
        late = [count - 1 - min(chance.randrange(count), chance.randrange(count)) for _ in range(4)]
        self.results = [(place, chance.random() < 0.7) for place in late[: 1 + self.states]]

    def forward(self, x, state):
        values = [self.first(x), *state]
        for kind, places, detail in self.instructions:
            operands = [values[place] for place in places]
            if kind == "product":
                number, reads_x = detail
                y = self.linears[number](torch.cat([*operands, *[x] * reads_x], 1))
                values += y.split(self.hidden_size, 1)
            elif kind == "vector":
                values.append(operands[0] * self.vectors[detail])
            elif kind == "binary":
                values.append(detail(operands[0], operands[-1]))
            else:
                values.append(detail(operands[0]))
        output, *new = [values[k].tanh() if squashed else values[k] for k, squashed in self.results]
        return output, tuple(new)


def everything(layer, x, state, lengths):
    variables = [t for t in (x, *state, *layer.parameters()) if t.requires_grad]
    x = x if lengths is None else pack_padded_sequence(x, lengths, enforce_sorted=False)
    results = tensors(layer(x, state))
    with torch.no_grad():
        inferred = tensors(layer(x, state))
    loss = weighted_sum(results) + 0 * state[0].sum()
    return [*results, *inferred, *torch.autograd.grad(loss, variables, materialize_grads=True)]


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(30, 200))]
)
def test_outputs_and_all_gradients(seed, monkeypatch):
    chance = random.Random(seed)
    inputs, hidden = chance.randint(1, 20), chance.choice([1, 2, 5, 16, 23, 40])
    steps, batch = chance.randint(1, 9), chance.randint(1, 14)
    cell = RandomCell(chance, inputs, hidden).double()
    for parameter in cell.parameters():
        parameter.requires_grad_(chance.random() < 0.9)
    x = leaf(steps, batch, inputs).requires_grad_(chance.random() < 0.7)
    state = tuple(leaf(batch, hidden) for _ in range(cell.states))
    lengths = chance.choice([None, [chance.randint(1, steps) for _ in range(batch)]])
    expected = everything(Recurrent(cell, engine="autograd"), x, state, lengths)

    # Share the work as a large job would be, in memory that starts as NaN.
    groups, slices = chance.choice([(1, 1), (min(2, batch), 1), (1, 2)])
    monkeypatch.setattr(
        team, "_groups_and_slices", lambda load, *_: (groups, slices if load.meetings else 1)
    )
    monkeypatch.setattr(cpu, "job_for", job.Job)
    for module in (cpu, job):
        monkeypatch.setattr(
            module, "workspace", lambda like, size: like.new_full((size,), torch.nan)
        )
    torch.set_num_threads(groups * slices)
    try:
        found = everything(Recurrent(cell, engine="compiled"), x, state, lengths)
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=1e-10)
