"""After an edit, the edit runs: no faster twin stands in for code that has changed."""

import inspect
from dataclasses import replace

import pytest
import torch
from torch import nn, tanh

from handgrad.errors import UserError
from handgrad.models import MLP, RNN, LeNet, RecurrentLayer, layers
from handgrad.models.layers import activations, batch_norm, proven, windows
from handgrad.models.recurrent.engines.self_contained import identity
from support import assert_same, edit, leaf

KINDS = [kind for _, kind in inspect.getmembers(layers, inspect.isclass)]


def test_the_proven_code_is_todays():
    operations = [kind.operation for kind in KINDS]
    written = [w for o in operations for w in (o.written_forward, o.written_backward)]
    assert {w.name: w.fingerprint for w in written} == proven.PROVEN


def test_an_edited_forward_runs_and_gets_its_own_gradient(monkeypatch):
    model = MLP(3, [4], 2).double()
    hidden, output = model.hidden[0].linear, model.output
    edit(monkeypatch, activations.relu, "where(off, 0, z)", "where(off, 0.5 * z, z)")
    assert_same(model, nn.Sequential(hidden, nn.LeakyReLU(0.5), output), leaf(5, 3))
    assert (model.hidden[0].activation.engine_used, output.engine_used) == ("autograd", "torch")
    monkeypatch.undo()
    assert model.hidden[0].activation.engine_used == "torch"


def test_an_edited_backward_runs(monkeypatch):
    edit(monkeypatch, activations.relu_backward, "where(off, 0, da)", "da")
    z = leaf(9)
    layers.ReLU()(z).sum().backward()
    assert z.grad.tolist() == [1] * 9


@pytest.mark.parametrize(
    ("function", "old", "new"),
    [
        (windows.windows, "return u.", "return 2 * u."),
        (batch_norm.update, "(mu - running.mean)", "1"),
    ],
)
def test_an_edited_helper_runs(monkeypatch, function, old, new):
    def result(engine):
        torch.manual_seed(0)
        model, x = LeNet(batch_norm=True, engine=engine).double(), leaf(3, 1, 28, 28)
        model(x)
        return model.eval()(x)

    before = result("auto")
    edit(monkeypatch, function, old, new)
    torch.testing.assert_close(result("auto"), result("autograd"))
    assert not torch.allclose(result("auto"), before)


def test_a_replaced_global_counts_as_an_edit(monkeypatch):
    monkeypatch.setattr(activations, "expm1", torch.exp)
    assert layers.ELU()(torch.zeros(1)).item() == 1


GAIN = 1.0


def scaled(x):
    return (lambda: GAIN * x)()


def nested_step(a_h):
    def inner():
        return torch.tanh(scaled(a_h))

    return inner()


def layer_with(engine, **changes):
    torch.manual_seed(0)
    kind = type("Own", (RecurrentLayer,), {"equations": replace(RNN.equations, **changes)})
    return kind(3, 4, engine=engine, dtype=torch.float64)


def test_a_kernel_follows_a_global_behind_a_lambda(monkeypatch):
    changes = {"step": nested_step, "step_backward": lambda dh, h: scaled(dh * (1 - h**2))}
    ours, right = (layer_with(engine, **changes) for engine in ("auto", "autograd"))
    for gain in (1.0, 3.0, 1.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert_same(ours, right, leaf(5, 2, 3))
        assert ours.engine_used == "compiled"


def test_so_does_the_check_of_a_cell_that_cannot_be_compiled(monkeypatch):
    changes = {
        "step": lambda a_h: scaled(a_h).sin(),
        "step_backward": lambda dh, a_h: dh * a_h.cos(),
    }
    layer = layer_with("manual", **changes)
    layer(leaf(5, 2, 3))
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    with pytest.raises(UserError, match="step_backward does not match step"):
        layer(leaf(5, 2, 3))


def test_a_change_between_forward_and_backward_gives_no_wrong_gradient(monkeypatch):
    changes = {"step": nested_step, "step_backward": lambda dh, h: scaled(dh * (1 - h**2))}
    output, _ = layer_with("manual", **changes)(leaf(5, 2, 3))
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    with pytest.raises(RuntimeError, match="changed between the forward and the backward"):
        output.sum().backward()


def plain_step(a_h):
    return GAIN * tanh(a_h)


def plain_step_backward(dh, a_h):
    return dh * GAIN * (1 - tanh(a_h) ** 2)


def test_a_self_contained_cell_follows_its_globals_and_its_code(monkeypatch):
    changes = {"step": plain_step, "step_backward": plain_step_backward}
    ours, right, x = layer_with("auto", **changes), layer_with("autograd", **changes), leaf(5, 2, 3)
    right.load_state_dict(ours.state_dict())
    assert identity(plain_step) is not None
    assert identity(nested_step) is None
    assert_same(ours, right, x)
    monkeypatch.setitem(globals(), "GAIN", 0.5)
    assert_same(ours, right, x)
    assert ours.engine_used == "compiled"
    edit(monkeypatch, plain_step, "GAIN *", "2 * GAIN *")
    edit(monkeypatch, plain_step_backward, "GAIN *", "2 * GAIN *")
    assert_same(ours, right, x)
    assert ours.engine_used == "compiled"
