"""The cell contract, and the guard against a stale derivative."""

from dataclasses import replace

import pytest
import torch
from torch import sigmoid, tanh
from torch.nn.functional import layer_norm
from torch.nn.utils.rnn import pack_padded_sequence

from handgrad.errors import UserError
from handgrad.models import LSTM, RNN, Equations, PeepholeLSTM, RecurrentLayer, trace
from support import ENGINES, HAND_DERIVED, EveryOperation, assert_same, leaf, twins

SHARPNESS = 1.0


def edited_step(a_i, a_f, a_g, a_o, c_prev):
    i, f, g, o = sigmoid(a_i), sigmoid(a_f), tanh(a_g), sigmoid(a_o)
    c = f * c_prev + i * g
    return i, f, g, o, c, o * tanh(SHARPNESS * c)


def layer_with(equations, engine, **options):
    torch.manual_seed(0)
    kind = type("Own", (RecurrentLayer,), {"equations": equations})
    return kind(3, 5, engine=engine, dtype=torch.float64, **options)


@pytest.mark.parametrize("engine", ENGINES)
def test_peephole_equals_its_equations_written_directly(engine):
    layer, x = PeepholeLSTM(3, 4, engine=engine, dtype=torch.float64), leaf(6, 2, 3)
    h = c = x.new_zeros(2, 4)
    for x_t in x:
        u = torch.cat([h, x_t], dim=1)
        a_i, a_f, a_g, a_o = (u @ layer.gate_matrix(n).T + layer.gate_bias(n) for n in "ifgo")
        c = sigmoid(a_f + layer.p_f_l0 * c) * c + sigmoid(a_i + layer.p_i_l0 * c) * tanh(a_g)
        h = sigmoid(a_o + layer.p_o_l0 * c) * tanh(c)
    variables = [x, *layer.parameters()]
    found, expected = ([y, *torch.autograd.grad(y.sum(), variables)] for y in (layer(x)[0][-1], h))
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=0)


def test_step_alone_gives_layers_directions_packing_and_trace():
    def step(a_h):
        return tanh(layer_norm(a_h, a_h.shape[-1:]))

    equations = Equations(step, gates=("h",), returns=("h",))
    layer, x = layer_with(equations, "auto", num_layers=2, bidirectional=True), leaf(4, 2, 3)
    with trace(layer) as steps:
        _, h = layer(pack_padded_sequence(x, [2, 4], enforce_sorted=False))
        h.sum().backward()
    assert layer.engine_used == "autograd"
    torch.testing.assert_close(h[:, 0], layer(x[:2, 0])[1])
    torch.testing.assert_close(steps["l1"].values["h"][1, 0], h[2, 0])
    with pytest.raises(UserError, match="has no step_backward"):
        layer_with(equations, "manual")(x)


@pytest.mark.parametrize("kind", [LSTM, EveryOperation])
def test_the_compiler_derives_a_missing_step_backward(kind):
    equations = replace(kind.equations, step_backward=None)
    layer = layer_with(equations, "auto", num_layers=2)
    assert_same(layer, layer_with(equations, "autograd", num_layers=2), leaf(4, 2, 3))
    assert layer.engine_used == "compiled"


@pytest.mark.parametrize("engine", HAND_DERIVED)
def test_stale_derivative_is_caught_at_each_edit(engine, monkeypatch):
    equations, x = replace(LSTM.equations, step=edited_step), leaf(4, 2, 3)
    named, auto, right = (layer_with(equations, name) for name in (engine, "auto", "autograd"))
    assert_same(named, right, x)
    monkeypatch.setitem(globals(), "SHARPNESS", 2.0)
    with pytest.raises(UserError, match="step_backward does not match step"):
        named(x)
    with pytest.warns(UserWarning, match="Using engine='autograd'"):
        assert_same(auto, right, x)
    assert auto.engine_used == "autograd"


SLOPE = torch.nn.Parameter(torch.tensor(0.5))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda a_h: a_h * SLOPE, "learned tensor"),
        (lambda a_h: a_h * (torch.rand_like(a_h) < 0.5), "random"),
        (lambda a_h: a_h - a_h.mean(0), "mixes"),
    ],
)
def test_steps_that_only_autograd_gets_right(step, reason):
    equations, x = Equations(step, lambda dh: dh, gates=("h",), returns=("h",)), leaf(4, 2, 3)
    auto = layer_with(equations, "auto")
    with trace(auto) as steps:
        output, _ = auto(x)
    assert auto.engine_used == "autograd"
    assert torch.equal(steps["l0"].values["h"], output)
    with pytest.raises(UserError, match=reason):
        layer_with(equations, "manual")(x)


def test_complex_weights_use_autograd():
    assert_same(
        *twins(RNN, 3, 4, engine="auto", dtype=torch.complex128),
        leaf(4, 2, 3, dtype=torch.complex128),
    )


def test_guard_sees_a_clamp_that_only_large_values_reach():
    def step(a_h):
        return a_h.clamp(-20, 20)

    equations = Equations(step, lambda dh: dh, gates=("h",), returns=("h",))
    with pytest.raises(UserError, match="a_h"):
        layer_with(equations, "manual")(leaf(4, 2, 3))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_guard_leaves_the_random_state_alone(mode):
    layer, x = layer_with(replace(LSTM.equations), "manual"), leaf(4, 2, 3)
    before = torch.get_rng_state()
    with mode():
        layer(x)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": lambda a_i, a_f, a_g, a_o, c_pre: 0}, "did you mean 'c_prev'"),
        ({"step": lambda a_i, a_f, a_g, c_prev: 0}, "must take a_o"),
        ({"step_backward": lambda dh, q: 0}, "argument of step_backward 'q'"),
        ({"states": ("c", "h")}, "must start with 'h'"),
        ({"returns": ("i", "f", "g", "o", "x", "c", "h")}, "step returned 6 values"),
    ],
)
def test_broken_contracts_are_explained(changes, message):
    with pytest.raises(UserError, match=message):
        layer_with(replace(LSTM.equations, **changes), "auto")(leaf(4, 2, 3))
