"""The cells of models/cells/, compiled, against their papers' equations in NumPy."""

import ast

import numpy as np
import pytest
import torch

from handgrad.models import Recurrent, trace
from handgrad.models.cells import CELLS
from support import ROOT, weighted_sum

UNITS = 8
ARGUMENTS = {"indrnn": {"limit": 0.6}, "slstm": {"heads": 2}, "lem": {"dt": 0.7}}


def sigmoid(a):
    return 1 / (1 + np.exp(-a))


def affine(w, name, v):
    return w[f"{name}.weight"] @ v + w.get(f"{name}.bias", 0)


def normalised(w, name, v):
    return w[f"{name}.weight"] * (v - v.mean()) / np.sqrt(v.var() + 1e-5) + w.get(f"{name}.bias", 0)


def layer_norm_lstm(w, x, h, c, _):
    a = normalised(w, "norm_h", affine(w, "U", h)) + normalised(w, "norm_x", affine(w, "W", x))
    f, i, o, g = (a + w["b"]).reshape(4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(normalised(w, "norm_c", c)), c, _


def textbook_gru(w, x, h, *_):
    r, z = (sigmoid(affine(w, f"W_{gate}", x) + affine(w, f"U_{gate}", h)) for gate in "rz")
    return z * h + (1 - z) * np.tanh(affine(w, "W_n", x) + affine(w, "U_n", r * h)), *_


def indrnn(w, x, h, *_):
    return np.maximum(0, affine(w, "W", x) + np.clip(w["u"], -0.6, 0.6) * h), *_


def min_gru(w, x, h, *_):
    return h + sigmoid(affine(w, "W_z", x)) * (affine(w, "W_h", x) - h), *_


def slstm(w, x, h, c, n):
    """With whole matrices, and without the stabiliser, which must change nothing."""
    nothing = np.zeros((UNITS // 2, UNITS // 2))
    R = np.vstack([np.block([[first, nothing], [nothing, second]]) for first, second in w["R"]])
    z, i, f, o = (affine(w, "W", x) + R @ h).reshape(4, -1)
    c, n = sigmoid(f) * c + np.exp(i) * np.tanh(z), sigmoid(f) * n + np.exp(i)
    return sigmoid(o) * c / n, c, n


def lem(w, x, y, z, _):
    dt, dt_bar = (0.7 * sigmoid(affine(w, f"W_{k}", y) + affine(w, f"V_{k}", x)) for k in "12")
    z = z + dt * (np.tanh(affine(w, "W_z", y) + affine(w, "V_z", x)) - z)
    return y + dt_bar * (np.tanh(affine(w, "W_y", z) + affine(w, "V_y", x)) - y), z, _


def by_the_paper(name, w):
    """The outputs for the input w["x"], one sequence at a time."""
    outputs = np.zeros((*w["x"].shape[:2], UNITS))
    for sequence in range(w["x"].shape[1]):
        state = np.zeros((3, UNITS))
        for t, x in enumerate(w["x"][:, sequence]):
            state = globals()[name](w, x, *state)
            outputs[t, sequence] = state[0]
    return torch.from_numpy(outputs)


@pytest.mark.parametrize("name", CELLS)
def test_outputs_and_gradients_are_the_papers(name):
    cell = CELLS[name](3, UNITS, **ARGUMENTS.get(name, {})).double()
    for parameter in cell.parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    x = torch.randn(6, 3, 3, dtype=torch.float64, requires_grad=True)
    layer = Recurrent(cell, engine="compiled")
    output, _ = layer(x)
    assert layer.engine_used == "compiled"
    variables = {"x": x, **dict(cell.named_parameters())}
    w = {key: variable.detach().numpy() for key, variable in variables.items()}
    torch.testing.assert_close(output, by_the_paper(name, w), atol=1e-10, rtol=0)

    weighted_sum([output]).backward()
    for key, variable in variables.items():
        step = 1e-6 * torch.randn_like(variable).numpy()
        up, down = (by_the_paper(name, w | {key: w[key] + sign * step}) for sign in (1, -1))
        change = weighted_sum([up - down]).item() / 2
        assert (variable.grad.numpy() * step).sum() == pytest.approx(change, rel=1e-5, abs=1e-13)


def test_the_slstm_neither_overflows_nor_divides_by_zero():
    x = 999 * torch.tensor([[[1.0], [-1.0]]]).expand(20, 2, 1)
    output, _ = Recurrent(CELLS["slstm"](1, 4), engine="autograd")(x)
    assert output.isfinite().all()


@pytest.mark.parametrize(
    ("name", "gates"),
    [
        ("layer_norm_lstm", {"f", "i", "o", "g"}),
        ("textbook_gru", {"r", "z", "n"}),
        ("min_gru", {"z"}),
        ("lem", {"gate_y", "gate_z", "candidate_y", "candidate_z"}),
    ],
)
def test_the_gates_have_names(name, gates):
    layer = Recurrent(CELLS[name](3, UNITS))
    with trace(layer) as traces:
        layer(torch.randn(2, 3, 3))
    assert gates <= set(traces["l0"].gates)


@pytest.mark.parametrize("name", CELLS)
def test_a_cell_imports_only_torch(name):
    for node in ast.walk(ast.parse((ROOT / f"models/cells/{name}.py").read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert ast.unparse(node).split()[1].partition(".")[0] == "torch"
