"""Each statement of docs/syllabus.md that a lesson computes, against its expected result."""

import re
from functools import cache
from itertools import pairwise
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient
from pytest import approx  # noqa: PT013

from handgrad.lessons import explain, lessons
from handgrad.lessons.page import Page
from handgrad.lessons.topics import gates
from support import ROOT

run_lesson = cache(explain)


def values(lesson, **inputs):
    return run_lesson(lesson, **inputs).values


def words(lesson, **inputs):
    """What the lesson prints, on one line."""
    return " ".join(repr(run_lesson(lesson, **inputs)).split())


def test_perceptron():
    right = values("perceptron")["right"]
    assert right["AND, perceptron"] == right["OR, perceptron"] == right["XOR, hidden layer"] == 4
    assert right["XOR, perceptron"] < 4


@pytest.mark.parametrize("function", ["wave", "bump"])
def test_universal_approximation(function):
    errors = list(values("approximation", function=function)["largest error"].values())
    assert all(wider < narrower for narrower, wider in pairwise(errors))
    assert errors[-1] < 0.002


def test_chain_rule():
    assert [values("chain_rule")[f"∂f/∂{name}"] for name in "qxyz"] == [-4, -4, -4, 3]
    assert [values("chain_rule", x=1, z=7)[f"∂f/∂{name}"] for name in "qxyz"] == [7, 7, 7, 6]


def test_mazurs_published_numbers():
    found = values("backprop")
    assert found["y"] == approx([0.75136507, 0.772928465], abs=1e-8)
    assert found["loss"] == approx(0.298371109, abs=1e-9)
    W1 = [[0.149780716, 0.19956143], [0.24975114, 0.29950229]]
    W2 = [[0.35891648, 0.408666186], [0.511301270, 0.561370121]]
    np.testing.assert_allclose([found["new W¹"], found["new W²"]], [W1, W2], atol=1e-8, rtol=0)
    y = np.array(found["y"])
    assert found["residual"] == approx(-(y - [0.01, 0.99]) * y * (1 - y))


def test_deltas_and_decay_equal_autograds():
    found = values("backprop", x=(1, -2), decay=0.3)
    W1, W2 = (
        torch.tensor(W, dtype=torch.float64, requires_grad=True)
        for W in ([[0.15, 0.2], [0.25, 0.3]], [[0.4, 0.45], [0.5, 0.55]])
    )
    z1 = W1 @ W1.new_tensor([1, -2]) + 0.35
    z2 = W2 @ z1.sigmoid() + 0.6
    J = (z2.sigmoid() - z2.new_tensor([0.01, 0.99])).square().sum() / 2
    J = J + 0.3 / 2 * (W1.square().sum() + W2.square().sum())
    d1, d2, dW1 = torch.autograd.grad(J, (z1, z2, W1))
    np.testing.assert_allclose([found["δ¹"], found["δ²"]], [d1.tolist(), d2.tolist()])
    np.testing.assert_allclose(found["new W¹"], (W1 - 0.5 * dW1).tolist())


def test_symmetry():
    found = values("symmetry")
    assert found["largest gap between units"]["zeros"] < 1e-9
    assert found["accuracy"]["zeros"] < 0.8 < 0.95 < found["accuracy"]["xavier"]


def test_vanishing_and_its_remedies():
    found = values("vanishing")
    assert found["largest σ′"] == approx(0.25, abs=1e-15)
    assert max(value for name, value in found.items() if "gap" in name) < 1e-15
    sigmoid, *remedies = found["ratio"].values()
    assert sigmoid < 1e-5
    assert len(remedies) == 5
    assert (found["start"]["sigmoid"], found["start"]["ReLU"]) == ("xavier", "kaiming")
    assert min(remedies) > 0.1


def test_exploding_chain():
    assert values("exploding")["∂L/∂w"] == 5_242_880
    assert values("exploding")["∂L/∂wₖ"] == [524_288] * 10


def test_giraffe():
    found = values("giraffe", language="chinese")
    assert list(found["p(长), one word"].values()) == approx([0.5, 0.5], abs=0.01)
    assert found["p(长), RNN"] == approx({"长颈鹿 脖子": 1, "河马 脖子": 0}, abs=0.01)
    assert "RNN learned" in words("giraffe", language="chinese")
    assert list(values("giraffe", gap=200)["p(long), RNN"].values()) == approx([0.5, 0.5], abs=0.01)
    assert "RNN did not learn" in words("giraffe", gap=200)


def test_product_of_jacobians():
    tanh, linear = values("jacobians"), values("jacobians", nonlinearity="identity")
    for found in (tanh, linear):
        assert max(*found["product's error"].values(), *found["sum's error"].values()) < 1e-10
    for rho, left in linear["gradient left at h₀"].items():
        assert left == approx(rho**100, rel=1e-9, abs=0)
    assert tanh["gradient left at h₀"][1.5] < 1e-4
    assert tanh["gradient left at h₀"][3] > 1e8


def test_lstm_step():
    v = {name: np.array(value) for name, value in values("lstm_step").items()}
    f, i, o = (1 / (1 + np.exp(-(v[f"W_{gate}"] @ v["u"] + v[f"b_{gate}"]))) for gate in "fio")
    c = f * [0.8, -1.5] + i * np.tanh(v["W_g"] @ v["u"] + v["b_g"])
    assert v["new c"] == approx(c)
    assert v["new h"] == approx(o * np.tanh(c))
    assert v["new h"] == approx(v["torch.nn.LSTMCell's h"])


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_equality(cell):
    found = values("equality", cell=cell)
    assert max(max(column.values()) for name, column in found.items() if "error" in name) < 1e-12
    assert found["output's gradient at the first step"] == 0 < found["‖dL/dh‖ at the first step"]


def test_gates():
    found = values("gates")
    for measure in ("recall", "useful share"):
        assert found[f"RNN's {measure}"][20] < found[f"RNN's {measure}"][1] - 0.3
    assert min(found["LSTM's recall"].values()) > 0.95
    assert found["unopened LSTM's recall"][20] < 0.2 < 0.95 < found["unopened LSTM's recall"][1]
    assert "forget_bias=3" in words("gates")
    assert "gates alone were not enough" in words("gates")


@pytest.mark.parametrize("inputs", [{}, {"noise": (20,), "seed": 101}])
def test_what_the_trained_lstm_writes(inputs):
    found, said = values("gates", **inputs), words("gates", **inputs)
    assert found["i in the noise after it"] < found["i at the mark"]
    assert found["|i ⊙ g| in the noise after it"] > found["|i ⊙ g| at the mark"]
    assert "gates do not shut in the noise" in said
    assert found["useful share of i ⊙ g in the noise"] > 0.8
    assert "writes again what it already holds" in said
    assert found["mean step of c"] > found["mean step of h"]
    assert found["lag-1 autocorrelation of c"] > found["lag-1 autocorrelation of h"]
    assert "c is the slower" in said


def test_the_gates_lesson_concludes_from_its_own_numbers():
    easy, untrained = words("gates", noise=(1,)), words("gates", noise=(20,), steps=1)
    assert "did not learn" not in easy
    assert untrained.count("did not learn") == 3
    assert "gates alone were not enough" not in easy + untrained
    assert "writes again" not in untrained


def test_gates_that_do_shut_are_reported_so():
    y, marks = torch.arange(8), torch.zeros(8, 5, dtype=torch.bool)
    marks[:, 1] = True
    i = torch.where(marks.T, 0.8, 0.02)[:, :, None]  # (time, batch, units)
    g = torch.randn(5, 8, 1).sign()
    page = Page("", {})
    gates.show_writing(page, {"i": i, "f": 1 - i, "i ⊙ g": i * g}, y, marks)
    assert page.values["|i ⊙ g| at the mark"] == approx(0.8)
    assert page.values["|i ⊙ g| in the noise after it"] == approx(0.02)
    assert "gates shut in the noise: a step there writes 0.025 times" in repr(page)


def test_an_edge_kernel_finds_edges():
    found = values("convolution")
    assert found["that row of the output"] == [0, 4, 4, 0, 0, 0, -4, -4, 0, 0]
    assert found["that row, max pooled"][:3] == [4, 4, 0]
    blocks = np.reshape(found["the two rows pooled together"], (2, 5, 2))
    assert found["that row, max pooled"] == blocks.max((0, 2)).tolist()
    assert found["that row, average pooled"] == blocks.mean((0, 2)).tolist()


def test_receptive_field():
    found = values("receptive_field")
    columns = ("output side", "field", "measured", "weights so far", "one kernel's")
    wanted = [[5, 3, 1], [3, 5, 7], [3, 5, 7], [9, 18, 27], [9, 25, 49]]
    assert [list(found[name].values()) for name in columns] == wanted
    strided = values("receptive_field", side=40, kernels=(5, 2, 3), strides=(2, 3, 1))
    assert strided["field"] == strided["measured"] == {1: 5, 2: 7, 3: 19}


def test_parameter_counts():
    found = values("parameters")
    assert list(found["MLP's parameters"].values()) == [12_560, 272, 170, 13_002]
    assert found["weights into 16 dense units"] == 576_000_000
    assert found["LeNet's parameters"]["total"] == 61_706


def test_a_recurrent_models_size_does_not_depend_on_length(handgrad):
    command = "describe", "model=rnn", "data=adding", "data.examples=50"
    short, long = (handgrad(*command, f"data.steps={n}").out.split()[-1] for n in (5, 500))
    assert short == long == f"{64 * (2 + 64 + 2) + 65:,}"


def test_the_command_takes_the_inputs_that_it_prints(handgrad):
    first = handgrad("explain", "backprop", "x=[1,2]", "rate=1e-2").out
    assert Path("outputs/lessons/backprop.png").read_bytes().startswith(b"\x89PNG")
    printed = re.search("Inputs: (.*)", first)[1].split()
    assert (
        handgrad("explain", "backprop", *printed).out
        == first
        != handgrad("explain", "backprop").out
    )


def test_the_syllabus_names_every_lesson_and_real_tests():
    page = (ROOT / "docs/syllabus.md").read_text()
    assert set(re.findall(r"explain (\w+)", page)) == set(lessons())
    sources = "".join(file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    assert all(f"def {name}(" in sources for name in re.findall(r"`(test_\w+)`", page))


@pytest.mark.parametrize("file", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda file: file.stem)
def test_notebook(file):
    notebook = nbformat.read(file, as_version=4)
    client = NotebookClient(notebook, timeout=300, skip_cells_with_tag="starts-a-server")
    executed = client.execute()
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    assert any("image/png" in str(output.get("data")) for output in outputs)
