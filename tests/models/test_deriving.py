"""What `handgrad derive` prints is run, and compared with autograd."""

import re
from pathlib import Path

import pytest
import torch

from handgrad.models.recurrent.plain.deriving import backward_source
from plain_cells import FORMULAS, KINDS, Formula, Normalised, Oscillator, Pair
from support import leaf, tensors


def assert_right(source, cell):
    names = {}
    exec(source, names)
    x, h, c = leaf(4, 3), leaf(4, 8), leaf(4, 8)
    previous = {Normalised: (h, c), Oscillator: Pair(h, c)}.get(type(cell), h)
    output, state = cell(x, previous)
    results = tensors(state) + [output] * all(output is not y for y in tensors(state))
    incoming = [torch.randn_like(y) for y in results]
    inputs, weights = [x, *tensors(previous)], list(cell.parameters())
    expected = torch.autograd.grad(results, inputs + weights, incoming, materialize_grads=True)

    with torch.no_grad():
        *d_inputs, d_weights = names["step_backward"](cell, *inputs, *incoming)
    # Each key is an expression for a weight, which autograd takes back to the parameters.
    terms = [
        (eval(key, {"cell": cell, "torch": torch, "x": x}) * d).sum()
        for key, d in d_weights.items()
    ]
    d_parameters = torch.autograd.grad(sum(terms), weights, materialize_grads=True)
    torch.testing.assert_close([*d_inputs, *d_parameters], expected, atol=1e-10, rtol=1e-10)


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"unused"}))
def test_each_operation(name):
    cell = Formula(FORMULAS[name]).double()
    assert_right(backward_source(cell, leaf(5, 3)), cell)


@pytest.mark.parametrize("kind", KINDS)
def test_whole_cells(kind):
    cell = kind(3, 8).double()
    assert_right(backward_source(cell, leaf(5, 3)), cell)


def test_a_cell_that_keeps_its_last_input():
    class Delay(torch.nn.Module):
        hidden_size = 3

        def forward(self, x, last):
            return x * last, x

    names, (x, last, d_last, d_output) = {}, leaf(4, 2, 3)
    exec(backward_source(Delay(), x), names)
    dx, d_last_prev, _ = names["step_backward"](Delay(), x, last, d_last, d_output)
    torch.testing.assert_close((dx, d_last_prev), (d_last + d_output * last, d_output * x))


def test_the_command(handgrad):
    outcome = handgrad("derive", "plain_cells:Normalised", "--input-size=3", "--hidden-size=8")
    assert "da_f = df * f * (1 - f)" in outcome.out
    assert_right(outcome.out, Normalised(3, 8).double())


def test_the_command_takes_equations_too(handgrad):
    outcome = handgrad("derive", "handgrad.models:LSTM")
    assert "di = dc_total * g" in outcome.out


def test_the_command_names_what_it_cannot_derive(handgrad):
    Path("mixing.py").write_text(
        "import torch\n"
        "class Cell(torch.nn.RNNCell):\n"
        "    def forward(self, x, h):\n"
        "        return h - h.mean(0)\n"
    )
    outcome = handgrad("derive", "mixing.py:Cell")
    assert outcome.failed
    assert re.fullmatch(
        r"error: cannot derive Cell, as the cell mixes examples, .*mixing.py:4", outcome.err
    )
