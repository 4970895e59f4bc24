"""Each form against torch.nn or a Python loop in float64: on a GPU, or with TRITON_INTERPRET=1.

Triton reads that variable on import, so test_triton.py runs this file in a process of its own.
"""

import os
from copy import deepcopy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from handgrad.compiler import back_ends, cuda
from handgrad.compiler.cuda import graphs
from handgrad.compiler.cuda.persistent import Persistent
from handgrad.compiler.cuda.plain import Replayed
from handgrad.compiler.cuda.stepwise import Stepwise
from handgrad.models import GRU, LSTM, RNN, PeepholeLSTM, Recurrent, trace
from plain_cells import FORMULAS, KINDS, Formula
from support import EveryOperation, outputs_and_gradients, relative_errors

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
BATCH = 3 if INTERPRETED else 18
on_a_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow


@pytest.fixture(autouse=True, params=[Persistent(), Stepwise(), Replayed()], ids=lambda f: f.name)
def form(request, monkeypatch):
    monkeypatch.setattr(back_ends, "back_end", lambda device_type: cuda)
    monkeypatch.setattr(cuda, "chosen_form", lambda *_: request.param)
    return request.param


def layers(kind, *sizes, dtype=torch.float32, **options):
    ours = kind(*sizes, engine="compiled", dtype=dtype, **options)
    right = (
        kind.twin(*sizes, **options) if kind.twin else kind(*sizes, engine="autograd", **options)
    )
    right.double().load_state_dict(ours.state_dict())
    return ours.to(DEVICE), right


def plain_layers(cell):
    right = Recurrent(deepcopy(cell).double(), engine="autograd")
    return Recurrent(cell, engine="compiled").to(DEVICE), right


def results(layer, x, lengths=None, with_state=False):
    x = x.to(next(layer.parameters()), copy=True).requires_grad_()
    x = x if lengths is None else pack_padded_sequence(x, lengths, enforce_sorted=False)
    if not with_state:
        return outputs_and_gradients(layer, x)
    with torch.no_grad():
        state = layer(x)[1]
    for tensor in state if isinstance(state, tuple) else [state]:
        tensor.requires_grad_()
    return outputs_and_gradients(layer, x, state)


@pytest.mark.parametrize("lengths", [None, [2, 5, 1] * (BATCH // 3)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (LSTM, {"num_layers": 2}),
        (LSTM, {"proj_size": 3, "bias": False}),
        (GRU, {"bidirectional": True}),
        (RNN, {"nonlinearity": "relu"}),
        (PeepholeLSTM, {}),
        (EveryOperation, {}),
    ],
)
def test_outputs_and_gradients(kind, options, lengths):
    x = torch.randn(5, BATCH, 3)
    found, right = (results(m, x, lengths, with_state=True) for m in layers(kind, 3, 20, **options))
    assert max(relative_errors(found, right)) < 3e-6


@pytest.mark.parametrize("kind", KINDS)
def test_plain_cells(kind):
    x, lengths = torch.randn(4, BATCH, 3), [2, 4, 1] * (BATCH // 3)
    found, right = (results(m, x, lengths, with_state=True) for m in plain_layers(kind(3, 12)))
    assert max(relative_errors(found, right)) < 1e-5


@pytest.mark.parametrize(
    "name", ["smooth", "soft", "waves", "logs", "powers", "extremes", "softmax"]
)
def test_each_operation(name):
    cell, x = Formula(FORMULAS[name]), torch.randn(2, 2, 3)
    pair = plain_layers(cell)
    for layer in pair:
        layer.cell.M.requires_grad_(False)
        layer.cell.v.requires_grad_(name in ("powers", "extremes"))
    assert max(relative_errors(*(results(m, x) for m in pair))) < 1e-5


def test_more_weights_than_the_registers_hold():
    x = torch.randn(3, 2, 3)
    assert max(relative_errors(*(results(m, x) for m in layers(LSTM, 3, 100)))) < 3e-6


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float16, 3e-3), pytest.param(torch.bfloat16, 3e-2, marks=on_a_gpu)],
)
@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_half_precision(kind, dtype, tolerance):
    x = torch.randn(6, 3, 3).to(dtype)
    found, right = (results(m, x) for m in layers(kind, 3, 20, dtype=dtype))
    assert {tensor.dtype for tensor in found} == {dtype}
    assert max(relative_errors(found, right)) < tolerance


@pytest.mark.parametrize("scale", [1e-20, 1e4])
def test_tiny_and_large_inputs(scale):
    x = scale * torch.randn(4, 2, 3)
    found, right = (results(m, x)[:3] for m in layers(LSTM, 3, 20, bias=False))
    assert max(relative_errors(found, right)) < 3e-6


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_non_finite_values_spread_as_in_torch(bad):
    x = torch.randn(4, 3, 3)
    x[2, 1, 0] = bad
    for found, right in zip(*(results(m, x) for m in layers(LSTM, 3, 20)), strict=True):
        assert torch.equal(found.isfinite().cpu(), right.isfinite())


@pytest.mark.parametrize("proj_size", [0, 3])
def test_trace(proj_size):
    ours, _ = layers(LSTM, 3, 20, proj_size=proj_size)
    plain, x, seen = deepcopy(ours), torch.randn(4, 3, 3), []
    plain.engine = "autograd"
    for layer in (ours, plain):
        with trace(layer) as steps:
            results(layer, x, [2, 4, 3])
        seen.append([steps["l0"].values, steps["l0"].grads])
    torch.testing.assert_close(*seen)


def pretend_capture(work):
    """Like a CUDA graph, a replay fills the same tensors each time."""
    given = work()

    def replay():
        for name, tensor in (work() or {}).items():
            given[name].copy_(tensor)

    return SimpleNamespace(replay=replay), given


@pytest.mark.parametrize(("kind", "options"), [(LSTM, {"proj_size": 3}), (GRU, {})])
@pytest.mark.parametrize("hidden", [5] if INTERPRETED else [64, 128, 300])
def test_repeated_calls_on_new_data_weights_and_lengths(form, kind, hidden, options, monkeypatch):
    """From the second call on, the stepwise and replayed forms run CUDA graphs."""
    if form.name == "persistent" and hidden > 128:
        pytest.skip("too large for this form")
    capture = mock.Mock(wraps=pretend_capture if INTERPRETED else graphs.capture)
    monkeypatch.setattr(graphs, "capture", capture)
    if INTERPRETED:
        monkeypatch.setattr(graphs, "stream_of", lambda tensor: "a stream")
    ours, right = layers(kind, 10, hidden, **options)
    batch = 2 if INTERPRETED else 33
    for steps, is_packed in [(19, False)] * 3 + [(17, True), (3, False)]:
        ours.reset_parameters()
        right.load_state_dict(ours.state_dict())
        x, lengths = torch.randn(steps, batch, 10), torch.randint(1, steps + 1, [batch])
        with torch.inference_mode():
            inferred = [ours(x.to(DEVICE))[0]], [right(x.double())[0]]
        pair = (results(m, x, lengths if is_packed else None) for m in (ours, right))
        assert max(relative_errors(*pair) + relative_errors(*inferred)) < 1e-5
    assert capture.called == (form.name != "persistent")
