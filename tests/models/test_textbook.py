"""The one-page networks equal torch.nn and the full layers, and find their own gradients."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from handgrad import models
from handgrad.models.building import build_model
from handgrad.models.data_shape import DataShape
from handgrad.models.textbook.lenet import LeNet
from handgrad.models.textbook.lstm import LSTM
from handgrad.models.textbook.mlp import MLP, CrossEntropy
from handgrad.models.textbook.rnn import RNN
from handgrad.models.textbook_twins import torch_network, torch_weights
from samples import VERSE, reviews
from support import ROOT, leaf

PAGES = ["mlp", "lenet", "rnn", "lstm"]


def source(page):
    return (ROOT / f"models/textbook/{page}.py").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES)
def test_a_page_imports_only_torch(page):
    nodes = list(ast.walk(ast.parse(source(page))))
    imported = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    imported += [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    assert {name.split(".")[0] for name in imported} == {"torch"}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_equals_torch_nn_and_finite_differences(handgrad, page):
    (result,) = json.loads(handgrad("compare", f"textbook_{page}", "--json").out)
    assert result["ok"] is True
    assert result["errors"]["parameter grad"] < 1e-12
    assert result["finite_difference_errors"]["parameter grad"] < 1e-5


@pytest.mark.parametrize(
    ("page", "name", "right", "wrong", "named"),
    [
        ("lstm", "LSTM", "dc_prev = dc * f", "dc_prev = dc", "dL/d(input) at time step 18"),
        ("lstm", "LSTM", "dW_o += dz_o", "dW_o = dz_o", "dL/d(W_o)"),
        ("lstm", "LSTM", "c = f * c_prev + i * g", "c = i * c_prev + f * g", "output at time"),
        ("rnn", "RNN", "dW_H += dz.T @ h_prev", "dW_H += dz.T @ h", "dL/d(W_H)"),
        ("mlp", "MLP", " + lambda_ * W[k]", "", "dL/d(W.0)"),
        ("lenet", "LeNet", "column + K] += d_window", "column + K] = d_window", "dL/d(input)"),
    ],
)
def test_a_slip_in_a_students_copy_is_found(handgrad, request, page, name, right, wrong, named):
    """This also shows that the written gradients are the ones that run."""
    module = f"copy_{request.node.callspec.indices['wrong']}"
    assert right in source(page)
    Path(f"{module}.py").write_text(source(page).replace(right, wrong), encoding="utf-8")
    outcome = handgrad("compare", f"{module}:{name}")
    assert outcome.failed
    assert f"first differs in {named}" in outcome.err
    assert "--against none" not in outcome.err


def test_options_that_a_page_lacks_are_refused(handgrad):
    assert "leave out --packed" in handgrad("compare", "textbook_lstm", "--packed").err


@pytest.mark.parametrize(
    ("page", "full", "shape"),
    [
        (lambda: LSTM(3, 5), lambda: models.LSTM(3, 5, engine="manual"), (7, 2, 3)),
        (lambda: RNN(3, 5), lambda: models.RNN(3, 5, engine="manual"), (7, 2, 3)),
        (lambda: MLP([3, 5, 4]), lambda: models.MLP(3, [5], 4, activation="sigmoid"), (2, 3)),
        (LeNet, lambda: models.LeNet((1, 32, 32), engine="manual"), (2, 1, 32, 32)),
    ],
)
def test_a_page_equals_the_full_layers(page, full, shape):
    page, full, x = page().double(), full().double(), leaf(*shape)
    weights = torch_weights(page, torch_network(page)).values()
    full.load_state_dict(dict(zip(full.state_dict(), weights, strict=True)))
    ours, theirs = (y[0] if isinstance(y, tuple) else y for y in (page(x), full(x)))
    dy = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, x, dy), torch.autograd.grad(theirs, x, dy))


def test_published_parameter_counts():
    assert sum(p.numel() for p in LeNet().parameters()) == 61_706
    assert sum(p.numel() for p in MLP([784, 16, 16, 10]).parameters()) == 13_002


def test_the_cross_entropy_survives_large_scores():
    z, y = 1e4 * torch.randn(5, 3), torch.randint(3, (5,))
    torch.testing.assert_close(CrossEntropy.apply(z, y), nn.functional.cross_entropy(z, y))


@pytest.mark.parametrize(("b_f", "share"), [(40.0, 1.0), (0.0, 0.5**50)])
def test_along_c_the_gradient_is_the_product_of_the_forget_gates(b_f, share):
    lstm = LSTM(2, 3).double()
    for parameter in lstm.parameters():
        nn.init.zeros_(parameter)
    nn.init.constant_(lstm.b_f, b_f)
    h, c = leaf(1, 3), leaf(1, 3)
    _, (_, last_c) = lstm(leaf(50, 1, 2), (h, c))
    last_c.sum().backward()
    torch.testing.assert_close(c.grad, torch.full_like(c, share), rtol=1e-9, atol=0)


@pytest.mark.parametrize("page", ["rnn", "lstm"])
def test_padding_changes_no_answer(page):
    data_shape = DataShape((6, 2), 3, padded=True)
    model = build_model({"name": f"textbook_{page}", "hidden_size": 4}, data_shape, seed=0)
    x = torch.randn(2, 6, 2)
    torch.testing.assert_close(model(x, torch.tensor([4, 6]))[:1], model(x[:1, :4]))


@pytest.mark.parametrize(
    "page", ["mlp", "rnn", "lstm", pytest.param("lenet", marks=pytest.mark.long)]
)
def test_a_page_learns_and_exports(train, handgrad, page):
    metrics = train(f"model=textbook_{page}", "trainer.max_epochs=4")
    assert metrics["test/acc"] > 0.75
    assert "onnxruntime agrees" in handgrad("export", "run").out


@pytest.mark.long
@pytest.mark.parametrize("page", ["mlp", "rnn", "lstm"])
def test_a_page_trains_on_text_and_sentences_in_mixed_precision(train, handgrad, page):
    Path("verse.txt").write_text(VERSE)
    reviews().to_csv("reviews.csv", index=False)
    model = f"model=textbook_{page}"
    train(model, "data=text", "data.path=verse.txt", "trainer.precision=bf16-mixed")
    assert not handgrad("sample", "run").failed
    target = f"data.target={reviews().columns[-1]}"
    train(model, "data=table", "data.path=reviews.csv", target, folder="sentences")
    for run in ("run", "sentences"):
        assert "onnxruntime agrees" in handgrad("export", run).out


def test_lenet_refuses_images_of_another_size():
    with pytest.raises(ValueError, match="32 × 32"):
        LeNet()(torch.zeros(2, 1, 28, 28))


def test_describe_shows_lenets_layers(handgrad):
    text = handgrad("describe", "model=textbook_lenet").out
    assert re.search(r"Conv2d +16×10×10 +2,416 +14×14", text)
    assert re.search(r"total +61,706", text)
