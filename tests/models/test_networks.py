"""The MLP, LeNet and the sequence models as wholes."""

import pytest
import torch
from torch import nn

from handgrad.errors import UserError
from handgrad.models import MLP, LeNet, layers, receptive_field
from handgrad.models.building import build_model
from handgrad.models.data_shape import DataShape
from support import assert_same, leaf, outputs_and_gradients

OPTIONS = {
    "mlp": {"hidden_sizes": [8, 8], "batch_norm": True, "residual": True, "dropout": 0.2},
    "lenet": {"batch_norm": True, "dropout": 0.2, "activation": "elu"},
    "rnn": {"hidden_size": 5, "num_layers": 2, "dropout": 0.2},
    "gru": {"hidden_size": 5, "bidirectional": True, "initial_state": "learned"},
    "lstm": {"hidden_size": 5, "proj_size": 3, "read": "pixels", "chrono": True},
}


def build(name, engine="auto", shape=(1, 8, 8), **options):
    options = OPTIONS.get(name, {}) | options
    return build_model({"name": name, "engine": engine, **options}, DataShape(shape, 10), seed=0)


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_published_parameter_counts():
    assert count(MLP(784, [16, 16], 10)) == 13_002
    assert count(LeNet((1, 28, 28))) == count(LeNet((1, 32, 32))) == 61_706


@pytest.mark.parametrize("engine", ["manual", "auto"])
@pytest.mark.parametrize("name", OPTIONS)
def test_engines_agree(name, engine):
    assert_same(build(name, engine).double(), build(name, "autograd").double(), leaf(4, 1, 8, 8))


@pytest.mark.parametrize("engine", ["autograd", "manual", "auto"])
@pytest.mark.parametrize("name", OPTIONS)
def test_runs_on_the_meta_device(name, engine):
    model = build(name, engine).to("meta")
    scores = model(torch.empty(4, 1, 8, 8, device="meta"))
    target = torch.empty(4, dtype=torch.long, device="meta")
    layers.CrossEntropyLoss(engine=engine)(scores, target).backward()
    assert scores.shape == (4, 10)
    assert all(p.grad.is_meta and p.grad.shape == p.shape for p in model.parameters())


@pytest.mark.parametrize("engine", ["autograd", "manual", "auto"])
@pytest.mark.parametrize("name", OPTIONS)
def test_autocast_stays_close_to_float32(name, engine):
    model, x = build(name, engine, dropout=0.0), torch.randn(16, 1, 8, 8)
    exact = torch.cat([t.flatten() for t in outputs_and_gradients(model, x)])
    with torch.autocast("cpu", torch.bfloat16):
        rough = torch.cat([t.flatten().float() for t in outputs_and_gradients(model, x)])
    assert torch.cosine_similarity(rough, exact, dim=0) > 0.98


def test_mlp_is_the_textbook_network():
    ours = MLP(6, [5, 4], 3, activation="tanh").double()
    theirs = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    theirs.double().load_state_dict(dict(zip(theirs.state_dict(), ours.parameters(), strict=True)))
    assert_same(ours, theirs, leaf(7, 6))


def test_residual_layers_add_their_input():
    model, x = MLP(4, [4, 4], 2, residual=True, init="zeros"), torch.randn(3, 4)
    assert torch.equal(model.hidden[1](model.hidden[0](x)), x)
    with pytest.raises(UserError, match="keep the width"):
        MLP(4, [5, 6], 2, residual=True)


@pytest.mark.parametrize(
    ("init", "deviation"), [("zeros", 0), ("normal", 1), ("xavier", 0.05), ("kaiming", 0.1)]
)
def test_initialisation(init, deviation):
    layer = MLP(200, [600], 2, init=init).hidden[0].linear
    assert layer.weight.std().item() == pytest.approx(deviation, rel=0.02)
    assert not layer.bias.any()


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 45), (3, 64, 20), (1, 5, 9)])
@pytest.mark.parametrize("kernel_size", [3, 4, 5, 7])
def test_lenet_takes_any_image_that_fits(shape, kernel_size):
    model = build("lenet", shape=shape, kernel_size=kernel_size, pooling="average")
    assert model(torch.randn(2, *shape)).shape == (2, 10)


def test_lenet_says_why_data_does_not_fit():
    with pytest.raises(UserError, match="lower kernel_size"):
        LeNet((1, 8, 8))
    with pytest.raises(UserError, match="needs images"):
        build("lenet", shape=(13,))


@pytest.mark.parametrize("shape", [(13,), (6, 4), (3, 5, 7)])
@pytest.mark.parametrize("name", ["mlp", "gru", "lstm"])
def test_other_models_take_any_shape(name, shape):
    assert build(name, shape=shape)(torch.randn(2, *shape)).shape == (2, 10)


def test_receptive_field_of_three_small_kernels():
    model = nn.Sequential(*(layers.Conv2d(1, 1, 3) for _ in range(3)))
    assert list(receptive_field(model).values()) == [(3, 3), (5, 5), (7, 7)]


def test_receptive_field_refuses_what_it_cannot_follow():
    with pytest.raises(UserError, match="through 1, a AdaptiveAvgPool2d"):
        receptive_field(nn.Sequential(nn.Conv2d(1, 1, 3), nn.AdaptiveAvgPool2d(4), nn.MaxPool2d(2)))


def test_receptive_field_is_the_support_of_a_linear_models_gradient():
    model = nn.Sequential(
        nn.Conv2d(1, 2, (3, 2), stride=(2, 1)),
        layers.AvgPool2d(2),
        nn.Conv2d(2, 1, 3, dilation=(1, 2)),
        nn.AvgPool2d(3, 1),
    )
    x = torch.randn(1, 1, 50, 50, requires_grad=True)
    model(x)[0, 0, 0, 0].backward()
    rows, columns = x.grad[0, 0].nonzero().amax(0).tolist()
    assert receptive_field(model)["3"] == (rows + 1, columns + 1)
