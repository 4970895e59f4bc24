import io
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.export import Dim

from handgrad.errors import UserError
from handgrad.models import GRU, LSTM, PeepholeLSTM, RNNCell, convert, revert
from support import assert_same, leaf


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.LSTM(
            3, 5, 2, batch_first=True, dropout=0.3, bidirectional=True, proj_size=2
        )
        self.blocks = nn.ModuleList([nn.GRU(4, 4, bias=False)] * 2)
        self.cell = nn.RNNCell(4, 2, bias=False, nonlinearity="relu")

    def forward(self, x):
        x, _ = self.encoder(x)
        for block in self.blocks:
            x, _ = block(x)
        return self.cell(x[-1])


def test_there_and_back_keeps_parameters_hooks_mode_and_random_state():
    model = Model().double().eval()
    model.encoder.register_forward_hook(lambda layer, inputs, result: (2 * result[0], result[1]))
    original, parameters, state = deepcopy(model), list(model.parameters()), torch.get_rng_state()
    assert convert(model, engine="manual") is model
    assert torch.equal(state, torch.get_rng_state())
    assert [type(m) for m in (model.encoder, model.blocks[0], model.cell)] == [LSTM, GRU, RNNCell]
    assert model.blocks[0] is model.blocks[1]
    assert model.encoder.engine == "manual"
    for change in (lambda model: model, revert):
        assert list(map(id, change(model).parameters())) == list(map(id, parameters))
        assert_same(model, original, leaf(2, 6, 3))
    assert repr(model) == repr(original)


def test_an_existing_optimizer_carries_on():
    models = [Model().double()]
    models.append(deepcopy(models[0]))
    optimizers, x = [torch.optim.Adam(m.parameters(), 0.1) for m in models], leaf(2, 6, 3)
    for step in range(4):
        if step == 2:
            convert(models[0])
        for model, optimizer in zip(models, optimizers, strict=True):
            torch.manual_seed(step)
            optimizer.zero_grad()
            model(x).sub(1).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


def test_a_bare_layer_stays_as_it_is():
    theirs = nn.LSTM(3, 4)
    theirs.note, handle = "mine", theirs.register_forward_hook(print)
    ours = convert(theirs)
    handle.remove()
    assert (ours.note, ours._forward_hooks) == ("mine", {})
    assert (type(ours), type(theirs)) == (LSTM, nn.LSTM)
    assert ours.weight_hh_l0 is theirs.weight_hh_l0


def test_what_cannot_be_swapped_is_named():
    with pytest.warns(UserWarning, match="left Special alone"):
        convert(nn.Sequential(type("Special", (nn.GRU,), {})(3, 4)))
    model = nn.Sequential(LSTM(3, 4), PeepholeLSTM(4, 4))
    with pytest.raises(UserError, match="no equal of PeepholeLSTM"):
        revert(model)
    assert type(model[0]) is LSTM


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.filterwarnings("error")
def test_a_converted_layer_is_an_instance_that_runs_none_of_torchs_arithmetic(kind, monkeypatch):
    theirs, x = kind(3, 4).double(), leaf(5, 3)
    ours, expected = convert(convert(theirs)), theirs(x)
    assert isinstance(ours, kind)
    monkeypatch.setattr(torch.nn.modules.rnn, "_VF", None)
    torch.testing.assert_close(ours(x), expected)


def test_initialisation_code_finds_the_weights():
    theirs = nn.LSTM(3, 4, 2, bidirectional=True, proj_size=2)
    ours = convert(theirs)
    assert ours._all_weights == theirs._all_weights
    for layer in (ours, deepcopy(ours).double(), revert(deepcopy(ours))):
        assert list(map(id, layer._flat_weights)) == list(map(id, layer.parameters()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "shape"), [(nn.LSTM, (6, 3, 4)), (nn.GRUCell, (3, 4))])
@pytest.mark.parametrize(
    "capture",
    [
        torch.jit.trace,
        lambda m, x: torch.onnx.export(m, (x,), io.BytesIO(), dynamo=False),
        lambda m, x: torch.export.export(m, (x,), dynamic_shapes=[{x.dim() - 2: Dim.AUTO}]),
    ],
    ids=["trace", "onnx", "export"],
)
def test_tracing_for_other_sizes_is_refused(capture, kind, shape):
    with pytest.raises(RuntimeError, match="revert"):
        capture(convert(kind(4, 5)), torch.randn(shape))
