"""The feed-forward layers against torch.nn and finite differences."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call

from handgrad.errors import UserError
from handgrad.models import layers
from support import assert_same, leaf

ENGINES = ["autograd", "manual"]  # `auto` is torch's kernel, which is held to the written code
CASES = {
    "linear": (layers.Linear, nn.Linear, (5, 3), (4, 5)),
    "linear, 3-D": (layers.Linear, nn.Linear, (5, 3), (2, 4, 5)),
    "linear, 1-D, no bias": (layers.Linear, nn.Linear, (5, 3, False), (5,)),
    "conv": (layers.Conv2d, nn.Conv2d, (2, 3, 3, 2, 1), (2, 2, 6, 5)),
    "conv, unbatched": (layers.Conv2d, nn.Conv2d, (2, 3, 2), (2, 4, 4)),
    "max pool": (layers.MaxPool2d, nn.MaxPool2d, (3, 2), (2, 2, 7, 6)),
    "average pool": (layers.AvgPool2d, nn.AvgPool2d, (2,), (2, 2, 5, 4)),
    "batch norm, 1-D": (layers.BatchNorm, nn.BatchNorm1d, (3,), (5, 3)),
    "batch norm, 2-D": (layers.BatchNorm, nn.BatchNorm2d, (3,), (2, 3, 3, 2)),
    "dropout": (layers.Dropout, nn.Dropout, (0.3,), (6, 7)),
    "dropout of all": (layers.Dropout, nn.Dropout, (1.0,), (6, 7)),
    "sigmoid": (layers.Sigmoid, nn.Sigmoid, (), (4, 5)),
    "tanh": (layers.Tanh, nn.Tanh, (), (4, 5)),
    "relu": (layers.ReLU, nn.ReLU, (), (4, 5)),
    "leaky relu": (layers.LeakyReLU, nn.LeakyReLU, (0.2,), (4, 5)),
    "elu": (layers.ELU, nn.ELU, (0.7,), (4, 5)),
}


def pair(ours, theirs, *arguments, engine):
    ours, theirs = ours(*arguments, engine=engine).double(), theirs(*arguments).double()
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    return ours, theirs


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", CASES)
def test_equals_torch_in_training_and_then_in_evaluation(case, engine):
    *kinds, arguments, shape = CASES[case]
    ours, theirs = pair(*kinds, *arguments, engine=engine)
    assert_same(ours, theirs, leaf(*shape))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-12, rtol=0)
    assert_same(ours.eval(), theirs.eval(), leaf(*shape))


@pytest.mark.parametrize("case", CASES)
def test_the_kernel_that_stands_in_equals_the_written_code(case):
    kind, _, arguments, shape = CASES[case]
    written = kind(*arguments, engine="manual").double()
    standing_in = deepcopy(written)
    standing_in.engine = "auto"
    assert (standing_in.engine_used, written.engine_used) == ("torch", "manual")
    assert_same(standing_in, written, leaf(*shape))
    assert_same(standing_in.eval(), written.eval(), leaf(*shape))


def test_so_do_the_kernels_of_the_losses_and_the_embedding():
    labels = torch.randint(4, (6,))
    for kind, sizes, inputs in (
        (layers.CrossEntropyLoss, (), (leaf(6, 4), labels)),
        (layers.MSELoss, (), (leaf(5, 2), leaf(5, 2))),
        (layers.Embedding, (4, 3), (labels,)),
    ):
        standing_in, written = (kind(*sizes, engine=e).double() for e in ("auto", "manual"))
        written.load_state_dict(standing_in.state_dict())
        assert_same(standing_in, written, *inputs)


@pytest.mark.parametrize("case", CASES)
def test_gradcheck(case):
    *kinds, arguments, shape = CASES[case]
    layer, _ = pair(*kinds, *arguments, engine="manual")
    names, weights = zip(*[("x", leaf(*shape)), *layer.named_parameters()], strict=True)

    def function(x, *weights):
        torch.manual_seed(0)
        return functional_call(layer, dict(zip(names[1:], weights, strict=True)), (x,))

    assert torch.autograd.gradcheck(function, weights)


sizes = st.tuples(st.integers(1, 3), st.integers(1, 3))


@settings(max_examples=60)
@given(st.sampled_from(ENGINES), sizes, sizes, sizes, sizes)
def test_any_window_equals_torch(engine, kernel, stride, padding, spare):
    x = leaf(2, 2, kernel[0] + 2 * spare[0] - 2, kernel[1] + spare[1])
    padding = (padding[0] - 1, padding[1] - 1)
    assert_same(*pair(layers.Conv2d, nn.Conv2d, 2, 3, kernel, stride, padding, engine=engine), x)
    assert_same(*pair(layers.AvgPool2d, nn.AvgPool2d, kernel, stride, engine=engine), x)
    with_ties = x.detach().round().requires_grad_()
    assert_same(*pair(layers.MaxPool2d, nn.MaxPool2d, kernel, stride, engine=engine), with_ties)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", ["sigmoid", "tanh", "relu", "leaky relu", "elu"])
def test_activations_at_the_extremes(case, engine):
    *kinds, arguments, _ = CASES[case]
    ours, theirs = pair(*kinds, *arguments, engine=engine)
    z = torch.tensor([-1e30, -200, -30, -1e-20, 0, 1e-20, 30, 200, 1e30], requires_grad=True)
    torch.testing.assert_close(ours(z), theirs(z), atol=0, rtol=1e-6)
    assert_same(ours, theirs, z, atol=1e-7, rtol=1e-6)
    assert ours(torch.tensor([torch.nan])).isnan()


@pytest.mark.parametrize("engine", ENGINES)
def test_losses_equal_torch(engine):
    entropy, squares = layers.CrossEntropyLoss(engine=engine), layers.MSELoss(engine=engine)
    for scale in (1, 1e4):
        z = (scale * torch.randn(6, 4, dtype=torch.float64)).requires_grad_()
        assert_same(entropy, nn.CrossEntropyLoss(), z, torch.randint(4, (6,)))
    assert_same(entropy, nn.CrossEntropyLoss(), leaf(2, 4, 3), torch.randint(4, (2, 3)))
    assert_same(squares, nn.MSELoss(), leaf(5, 2), leaf(5, 2))
    assert torch.autograd.gradcheck(entropy, (leaf(3, 4), torch.tensor([0, 3, 1])))
    assert torch.autograd.gradcheck(squares, (leaf(3, 4), leaf(3, 4)))
    with pytest.raises(ValueError, match=r"\(5, 1\), got \(5,\)"):
        squares(leaf(5, 1), leaf(5))


@pytest.mark.parametrize("case", ["linear", "linear, 3-D", "conv", "batch norm, 2-D", "max pool"])
def test_manual_output_can_be_edited_in_place(case):
    *kinds, arguments, shape = CASES[case]
    ours, theirs = (
        nn.Sequential(m, nn.ReLU(inplace=True)) for m in pair(*kinds, *arguments, engine="manual")
    )
    assert_same(ours, theirs, leaf(*shape))


def test_manual_notices_an_input_edited_before_backward():
    a = torch.randn(2, 3)
    z = layers.Linear(3, 2, engine="manual")(a)
    a.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        z.sum().backward()


def test_manual_refuses_what_it_cannot_differentiate():
    layer, x = layers.Tanh(engine="manual"), leaf(3)
    with pytest.raises(RuntimeError, match="engine='autograd'"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="engine='autograd'"):
        torch.func.grad(lambda x: layer(x).sum())(x)


def test_same_seed_gives_torchs_starting_weights():
    for ours, theirs, arguments, _ in (CASES["linear"], CASES["conv"]):
        torch.manual_seed(3)
        found = ours(*arguments).state_dict()
        torch.manual_seed(3)
        torch.testing.assert_close(found, theirs(*arguments).state_dict())


def test_unknown_engine_is_named():
    with pytest.raises(UserError, match="did you mean 'manual'"):
        layers.ReLU(engine="manul")


@pytest.mark.parametrize("engine", ENGINES)
def test_embedding(engine):
    ours, theirs = layers.Embedding(5, 3, engine=engine), nn.Embedding(5, 3)
    theirs.load_state_dict(ours.state_dict())
    tokens, delta = torch.randint(5, (4, 6)), torch.randn(4, 6, 3)
    for layer in (ours, theirs):
        layer(tokens).backward(delta)
    torch.testing.assert_close(ours(tokens), theirs(tokens))
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)
