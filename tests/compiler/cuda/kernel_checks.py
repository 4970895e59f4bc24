"""The Triton engine against torch.nn in float64: on a GPU, or on the CPU with TRITON_INTERPRET=1.

Triton reads that variable on import, so test_triton.py runs this file in a process of its own.
"""

import os
from copy import deepcopy

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from handgrad.compiler import cuda
from handgrad.compiler.cuda import graphs, launch
from handgrad.models import GRU, LSTM, RNN, PeepholeLSTM, trace
from handgrad.models.recurrent.engines import compiled
from support import EveryOperation, outputs_and_gradients, relative_errors

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
on_a_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on overflow


@pytest.fixture(autouse=True, params=["persistent", "stepwise"])
def form(request, monkeypatch):
    monkeypatch.setattr(compiled, "_back_end", lambda device_type: cuda)
    if request.param == "stepwise":
        monkeypatch.setattr(launch, "ON_CHIP", 0)
    return request.param


def layers(kind, *sizes, dtype=torch.float32, **options):
    ours = kind(*sizes, engine="compiled", dtype=dtype, **options)
    right = (
        kind.twin(*sizes, **options) if kind.twin else kind(*sizes, engine="autograd", **options)
    )
    right.double().load_state_dict(ours.state_dict())
    return ours.to(DEVICE), right


def results(layer, x, lengths=None, with_state=False):
    like = layer.weight_hh_l0
    x = x.to(like, copy=True).requires_grad_()
    x = x if lengths is None else pack_padded_sequence(x, lengths, enforce_sorted=False)
    with torch.no_grad():
        final = layer(x)[1] if with_state else ()
    state = [s.requires_grad_() for s in (final if isinstance(final, tuple) else [final])]
    return outputs_and_gradients(
        layer, x, tuple(state) if len(state) > 1 else state[0] if state else None
    )


@pytest.mark.parametrize("lengths", [None, [2, 4, 1] * 6])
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
    x = torch.randn(4, 18, 3)
    found, right = (results(m, x, lengths, with_state=True) for m in layers(kind, 3, 20, **options))
    assert max(relative_errors(found, right)) < 3e-6


def test_more_units_than_one_tile():
    x = torch.randn(3, 2, 3)
    assert max(relative_errors(*(results(m, x) for m in layers(GRU, 3, 200)))) < 3e-6


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float16, 3e-3), pytest.param(torch.bfloat16, 3e-2, marks=on_a_gpu)],
)
def test_half_precision(dtype, tolerance):
    x = torch.randn(6, 3, 3).to(dtype)
    found, right = (results(m, x) for m in layers(LSTM, 3, 20, dtype=dtype))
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


@on_a_gpu
@pytest.mark.parametrize("options", [{}, {"proj_size": 24}])
@pytest.mark.parametrize("hidden", [64, 128, 300])
def test_repeated_calls_on_new_data_and_weights(form, hidden, options):
    """From the second call on, the stepwise form replays a CUDA graph."""
    graphs._seen.clear()
    for _ in range(4):
        x = torch.randn(50, 33, 10)
        assert (
            max(relative_errors(*(results(m, x) for m in layers(LSTM, 10, hidden, **options))))
            < 1e-5
        )
    if form == "stepwise":
        assert any(graphs._seen.values())
