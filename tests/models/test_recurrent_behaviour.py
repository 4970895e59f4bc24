"""The recurrent layers behave as any PyTorch module does."""

import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from handgrad.errors import UserError
from handgrad.models import GRU, LSTM, RNN, GRUCell, LSTMCell, chrono_, forget_bias_, orthogonal_
from support import ENGINES, HAND_DERIVED, assert_same, leaf, tensors, twins, weighted_sum

every_engine = pytest.mark.parametrize("engine", ENGINES)


class Using(nn.Module):
    """`function(layer, *arguments)` as a module."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, *arguments):
        return self.function(self.layer, *arguments)


def assert_same_use(function, layers, *arguments):
    assert_same(*(Using(layer, function) for layer in layers), *arguments)


@every_engine
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(engine, mode):
    ours, theirs = twins(LSTM, 3, 4, engine=engine)
    with mode():
        x = leaf(5, 2, 3)
        found = tensors(ours(x))
        torch.testing.assert_close(found, tensors(theirs(x)))
    assert not any(tensor.requires_grad for tensor in found)


@every_engine
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(engine, dtype):
    ours, theirs = twins(LSTM, 3, 4, 2, engine=engine, dtype=torch.float32)
    x = torch.randn(5, 2, 3).to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        output, state = ours(x)
        ours(x, state)
        output.float().sum().backward()
    theirs(x.float())[0].sum().backward()
    assert output.dtype == torch.bfloat16
    torch.testing.assert_close(
        ours.weight_hh_l0.grad, theirs.weight_hh_l0.grad, atol=0.01, rtol=0.02
    )


@every_engine
def test_frozen_parameters(engine):
    layers = twins(GRU, 3, 4, 2, engine=engine)
    for layer in layers:
        layer.weight_hh_l0.requires_grad_(False)
        layer.bias_ih_l1.requires_grad_(False)
    assert_same(*layers, torch.randn(5, 2, 3, dtype=torch.float64))
    assert_same(*(layer.requires_grad_(False) for layer in layers), leaf(5, 2, 3))


@every_engine
def test_non_contiguous_input_state_and_weights(engine):
    layers = twins(LSTM, 3, 4, engine=engine)
    for layer in layers:
        layer.weight_hh_l0.data = layer.weight_hh_l0.data.T.contiguous().T
    state = leaf(1, 4, 2).transpose(1, 2), leaf(1, 1, 4).expand(1, 2, 4)
    assert_same(*layers, leaf(6, 2, 10)[::2, :, ::2].permute(2, 1, 0), state)


@every_engine
@pytest.mark.parametrize(
    "loss",
    [
        lambda output, state: output.sum(),
        lambda output, state: output[-1].mean(),
        lambda output, state: output.sum(0),
        lambda output, state: output.sum(2),
        lambda output, state: state[1].sum(),
    ],
)
def test_losses_on_part_of_the_result(engine, loss):
    assert_same_use(
        lambda layer, x: loss(*layer(x)), twins(LSTM, 3, 4, engine=engine), leaf(5, 2, 3)
    )


@every_engine
@pytest.mark.parametrize("duplicate", [deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies(engine, duplicate):
    ours, theirs = twins(RNN, 3, 4, nonlinearity="relu", engine=engine)
    ours(leaf(5, 2, 3))
    copy = duplicate(ours)
    ours.reset_parameters()
    assert copy.engine == engine
    assert_same(copy, theirs, leaf(5, 2, 3))


@every_engine
def test_backward_twice(engine):
    layer, x = LSTM(3, 4, engine=engine), torch.randn(5, 2, 3)
    loss = weighted_sum(tensors(layer(x)))
    loss.backward(retain_graph=True)
    once = [parameter.grad.clone() for parameter in layer.parameters()]
    loss.backward()
    torch.testing.assert_close([p.grad / 2 for p in layer.parameters()], once)


@every_engine
@pytest.mark.parametrize("kind", [RNN, GRU, LSTM])
def test_results_can_be_edited_in_place(kind, engine):
    ours, theirs = twins(kind, 3, 4, engine=engine)
    in_place = Using(ours, lambda layer, x: [y.mul_(3).relu_() for y in tensors(layer(x))])
    copied = Using(theirs, lambda layer, x: [y.mul(3).relu() for y in tensors(layer(x))])
    assert_same(in_place, copied, leaf(5, 2, 3))


@every_engine
def test_weights_changed_before_backward_are_noticed(engine):
    layer = GRU(3, 4, engine=engine)
    output, _ = layer(torch.randn(5, 2, 3))
    layer.reset_parameters()
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


@every_engine
def test_inside_a_compiled_model(engine):
    def function(layer, x):
        return layer(x.sin())[0].cos()

    torch.compiler.reset()
    ours, theirs = twins(LSTM, 3, 4, engine=engine)
    compiled = torch.compile(Using(ours, function), backend="aot_eager")
    for steps in (3, 7):
        x = leaf(steps, 2, 3)
        found, expected = (
            torch.autograd.grad(m(x).sum(), x) for m in (compiled, Using(theirs, function))
        )
        torch.testing.assert_close(found, expected, atol=1e-10, rtol=0)


@every_engine
def test_activation_checkpointing_and_parametrised_weights(engine):
    layers = [
        parametrizations.weight_norm(m, "weight_hh_l0") for m in twins(GRU, 3, 4, engine=engine)
    ]
    assert_same_use(
        lambda layer, x: checkpoint(layer, x, use_reentrant=False), layers, leaf(5, 2, 3)
    )


@pytest.mark.parametrize(
    "capture", [lambda m, x: torch.export.export(m, (x,)).module(), lambda m, x: make_fx(m)(x)]
)
def test_captured_graphs_compute_the_layer(capture):
    ours, theirs = twins(LSTM, 3, 4, engine="auto")
    graph, x = capture(Using(ours, lambda layer, x: layer(x)[0]), leaf(5, 2, 3)), leaf(5, 2, 3)
    torch.testing.assert_close(graph(x), theirs(x)[0])


def gradient_penalty(layer, x):
    (gradient,) = torch.autograd.grad(weighted_sum(tensors(layer(x))), x, create_graph=True)
    return gradient**2


def jacobian(layer, x):
    return torch.func.jacrev(lambda x: layer(x)[0])(x)


def tangent(layer, x):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, torch.ones_like(x)))[0]).tangent


@pytest.mark.parametrize("engine", ["autograd", "auto"])
def test_double_backward_and_transforms(engine):
    ours, theirs = twins(LSTM, 3, 4, 2, engine=engine)
    x = leaf(5, 2, 3)
    assert_same_use(gradient_penalty, (ours, theirs), x)
    expected = torch.autograd.functional.jacobian(lambda x: theirs(x)[0], x)
    torch.testing.assert_close(jacobian(ours, x), expected)
    torch.testing.assert_close(tangent(ours, x), expected.sum((3, 4, 5)))
    by_example = torch.func.vmap(lambda x: ours(x)[0], in_dims=1, out_dims=1)
    torch.testing.assert_close(by_example(x), theirs(x)[0])


@pytest.mark.parametrize("engine", ["autograd", "auto"])
def test_vectorised_jacobian(engine):
    layers, x = twins(GRU, 3, 4, engine=engine), leaf(5, 2, 3)
    found, expected = (
        torch.autograd.functional.jacobian(lambda x, m=m: m(x)[0], x, vectorize=True)
        for m in layers
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("engine", HAND_DERIVED)
@pytest.mark.parametrize("use", [gradient_penalty, jacobian, tangent])
def test_named_engines_refuse_what_they_cannot_differentiate(use, engine):
    with pytest.raises(RuntimeError, match="use engine='autograd'"):
        use(LSTM(3, 4, engine=engine, dtype=torch.float64), leaf(5, 2, 3))


def test_gate_matrices_act_on_h_and_x_side_by_side():
    cell, x, h, c = LSTMCell(3, 4), torch.randn(3), torch.randn(4), torch.randn(4)
    f, i, o, g = (cell.gate_matrix(n) @ torch.cat([h, x]) + cell.gate_bias(n) for n in "fiog")
    c_next = f.sigmoid() * c + i.sigmoid() * g.tanh()
    torch.testing.assert_close(cell(x, (h, c)), (o.sigmoid() * c_next.tanh(), c_next))
    layer = LSTM(3, 4, 2, bidirectional=True)
    assert torch.equal(layer.gate_matrix("f", "l1_reverse")[:, 4:], layer.weight_ih_l1_reverse[4:8])


@every_engine
def test_learned_initial_state(engine):
    ours = LSTM(3, 4, engine=engine, learn_initial_state=True, dtype=torch.float64)
    theirs, x = nn.LSTM(3, 4, dtype=torch.float64), leaf(5, 2, 3)
    theirs.load_state_dict(ours.state_dict(), strict=False)
    state = nn.init.normal_(ours.initial_h_l0), nn.init.normal_(ours.initial_c_l0)
    outputs = ours(x)[0], theirs(x, tuple(s.expand(1, 2, 4) for s in state))[0]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), state) for y in outputs))


def test_initialisations():
    lstm, gru = LSTM(3, 200, 2), GRUCell(3, 4)
    orthogonal_(lstm, gain=1.5)
    W_f = lstm.gate_matrix("f", "l1")[:, :200]
    torch.testing.assert_close(W_f @ W_f.T, 1.5**2 * torch.eye(200), atol=1e-4, rtol=0)
    forget_bias_(gru, 2.0)
    assert gru.gate_bias("z").tolist() == [2.0] * 4  # not doubled by the second bias vector
    chrono_(lstm, max_steps=100)
    memory = 1 / (1 - lstm.gate_bias("f").sigmoid())
    assert 2 <= memory.min() < 10
    assert 90 < memory.max() <= 100.01
    assert torch.equal(lstm.gate_bias("i"), -lstm.gate_bias("f"))
    with pytest.raises(UserError, match="no forget-gate bias"):
        forget_bias_(RNN(3, 4))
