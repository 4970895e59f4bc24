"""`handgrad compare` passes what is right, and catches planted faults."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn, tanh

from handgrad.models import GRU, LSTM, PeepholeLSTM, RecurrentLayer, layers
from handgrad.models.recurrent import gru, lstm, peephole
from support import NAMED


def swapped_step(a_i, a_f, a_g, a_o, c_prev):
    return lstm.step(a_f, a_i, a_g, a_o, c_prev)


def without_later_steps(dh, i, f, g, o, c, c_prev):
    return lstm.step_backward(dh, 0 * dh, i, f, g, o, c, c_prev)


def without_direct_path(dh, r, z, n, ah_n, h_prev):
    *gates, dh_prev = gru.step_backward(dh, r, z, n, ah_n, h_prev)
    return *gates, 0 * dh_prev


def without_a_peephole(dh, dc, i, f, g, o, c, c_prev, p_i, p_f, p_o):
    return peephole.step_backward(dh, dc, i, f, g, o, c, c_prev, p_i, p_f, 0 * p_o)


class SwappedGates(LSTM):
    equations = replace(LSTM.equations, step=swapped_step, step_backward=None)


class DroppedTerm(LSTM):
    equations = replace(LSTM.equations, step_backward=without_later_steps)


class DroppedPath(GRU):
    equations = replace(GRU.equations, step_backward=without_direct_path)


class DroppedPeephole(PeepholeLSTM):
    equations = replace(PeepholeLSTM.equations, step_backward=without_a_peephole)


class StudentRNN(nn.Module):
    """Owes nothing to handgrad."""

    slip_at = detach_at = None

    def __init__(self, input_size, hidden_size):
        super().__init__()
        for name, parameter in nn.RNN(input_size, hidden_size).named_parameters():
            self.register_parameter(name, parameter)

    def forward(self, x, h=None):
        h, outputs = x.new_zeros(x.shape[1], len(self.bias_hh_l0)) if h is None else h[0], []
        for t, x_t in enumerate(x):
            h = 0 * h if t == self.slip_at else h.detach() if t == self.detach_at else h
            h = tanh(
                x_t @ self.weight_ih_l0.T
                + self.bias_ih_l0
                + h @ self.weight_hh_l0.T
                + self.bias_hh_l0
            )
            outputs.append(h)
        return torch.stack(outputs), h[None]


class Forgetful(StudentRNN):
    slip_at = 7


class Truncated(StudentRNN):
    detach_at = 12


def results(handgrad, *words):
    outcome = handgrad("compare", "--json", *words)
    found = json.loads(outcome.out)
    assert outcome.failed == any(result["ok"] is False for result in found)
    return found


def test_every_built_in_layer_passes(handgrad):
    found = results(handgrad, "--steps", "5")
    assert {r["name"] for r in found if r["ok"] is not True} == {"peephole_lstm"}
    assert {r["engine"] for r in found if r["name"] == "lstm"} == set(NAMED)
    assert {"conv", "batch_norm", "cross_entropy", "gru_cell"} < {r["name"] for r in found}
    assert len(found[0]["errors"]) == 5
    assert 0 < max(found[0]["finite_difference_errors"].values()) < 1e-7


@pytest.mark.parametrize(
    "flags",
    [
        "--num-layers 2 --bidirectional --proj-size 5 --packed --dropout 0.3",
        "--dtype float32 --batch-first --no-bias --nonlinearity relu --steps 200",
        "--dtype bfloat16",
        "--dtype float16 --batch 1 --steps 1",
    ],
)
def test_options_pass(handgrad, flags):
    outcome = handgrad("compare", "lstm", "gru", "rnn", "conv", *flags.split())
    assert not outcome.failed, outcome.err
    assert "finite diff." in outcome.out


@pytest.mark.parametrize(
    ("name", "engine", "tensor", "step"),
    [
        ("SwappedGates", "autograd", "i of l0", 0),
        ("DroppedTerm", "manual", "dL/d(input)", 19),
        ("DroppedPath", "manual", "dL/dh of l0", 18),
        ("DroppedPeephole", "manual", "dL/d(input)", 19),
        ("Forgetful", "auto", "output", 7),
        ("Truncated", "auto", "dL/d(input)", 11),
    ],
)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_planted_faults_are_caught_and_placed(handgrad, name, engine, tensor, step, dtype):
    (result,) = results(handgrad, f"{__name__}:{name}", "--engine", engine, "--dtype", dtype)
    assert not result["ok"]
    assert (result["first_difference"]["tensor"], result["first_difference"]["step"]) == (
        tensor,
        step,
    )


@pytest.mark.parametrize(
    "words",
    [
        "max_pool --dtype bfloat16",
        "max_pool --batch 64 --image-size 28",
        "rnn --nonlinearity relu --hidden-size 128 --steps 100 --batch 32 --engine compiled",
    ],
)
def test_kinks_raise_no_false_alarm(handgrad, words):
    assert not handgrad("compare", *words.split()).failed


def test_finite_differences_alone_catch_a_wrong_gradient(handgrad):
    names = (f"{__name__}.StudentRNN", f"{__name__}.Truncated")
    right, wrong = results(handgrad, *names, "--against", "none")
    assert right["verdict"] == "gradients right; not compared with torch.nn"
    assert "finite differences" in wrong["first_difference"]["tensor"]


def test_a_fault_in_a_feed_forward_derivative(handgrad, monkeypatch):
    slip = replace(layers.Sigmoid.operation, backward=lambda da, a: (da * a,))
    monkeypatch.setattr(layers.Sigmoid, "operation", slip)
    outcome = handgrad("compare", "sigmoid")
    assert outcome.failed
    assert "MISMATCH" in outcome.out
    assert "sigmoid (manual) first differs in dL/d(input)" in outcome.err


def test_a_class_in_the_current_folder(handgrad, tmp_path):
    (tmp_path / "homework.py").write_text("import torch\nclass Mine(torch.nn.GRUCell): pass\n")
    (result,) = results(handgrad, "homework.py:Mine")
    assert (result["ok"], result["reference"]) == (True, "torch.nn")


class NoMemory(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.projection = nn.Linear(input_size, hidden_size)

    def forward(self, x, state=None):
        output = self.projection(x)
        return output, output[-1:]


@pytest.mark.parametrize("name", [f"{__name__}:NoMemory", "peephole_lstm"])
def test_what_was_not_compared_never_reads_as_equal(handgrad, name):
    outcome = handgrad("compare", name)
    assert not outcome.failed
    assert "gradients right; not compared with torch.nn" in outcome.out
    assert "ok" not in outcome.out.split()
    assert {result["ok"] for result in results(handgrad, name)} == {None}
    assert handgrad("compare", name, "--against", "lstm").failed


def test_an_rnn_without_activation_is_not_passed_as_torchs(handgrad):
    assert handgrad("compare", "rnn", "--nonlinearity", "identity", "--against", "rnn").failed


def own_lstm(step, gates):
    equations = replace(
        LSTM.equations,
        step=step,
        step_backward=None,
        gates=gates,
        forget_gate=None,
        input_gate=None,
    )
    return type("Own", (RecurrentLayer,), {"equations": equations})


def sigmoid_candidate(a_i, a_f, a_g, a_o, c_prev):
    i, f, g, o = (a.sigmoid() for a in (a_i, a_f, a_g, a_o))
    c = f * c_prev + i * g
    return i, f, g, o, c, o * tanh(c)


WrongCandidate = own_lstm(sigmoid_candidate, "ifgo")
ForgetFirst = own_lstm(lstm.step, "figo")
OtherNames = own_lstm(
    lambda a_w, a_k, a_n, a_s, c_prev: lstm.step(a_w, a_k, a_n, a_s, c_prev), "snkw"
)


def test_own_equations_with_torchs_weights_are_compared_with_torch(handgrad):
    by_autograd, compiled = results(handgrad, f"{__name__}:WrongCandidate")
    for wrong in (by_autograd, compiled):
        assert (wrong["ok"], wrong["first_difference"]["tensor"]) == (False, "g of l0")
    for name in ("ForgetFirst", "OtherNames"):
        found = results(handgrad, f"{__name__}:{name}", "--steps", "4")
        assert {(right["ok"], right["reference"]) for right in found} == {(True, "torch.nn")}
