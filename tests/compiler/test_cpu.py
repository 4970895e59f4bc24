"""What is particular to the compiled CPU engine. The equality tests cover it too."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numba
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from handgrad.compiler import cpu
from handgrad.compiler.cpu import jit, job, memory, team
from handgrad.errors import UserError
from handgrad.models import GRU, LSTM, RNN, Equations, PeepholeLSTM, RecurrentLayer, trace
from support import (
    ROOT,
    EveryOperation,
    assert_same,
    leaf,
    outputs_and_gradients,
    relative_errors,
    tensors,
    twins,
    weighted_sum,
)


@pytest.fixture(autouse=True)
def _one_thread_afterwards():
    yield
    torch.set_num_threads(1)


def with_reference(kind, *sizes, **options):
    ours = kind(*sizes, engine="compiled", dtype=torch.float64, **options)
    right = deepcopy(ours)
    right.engine = "autograd"
    return ours, right


@settings(max_examples=60)
@given(st.data())
def test_any_way_of_sharing_out_the_work(data):
    """Small jobs, cut as large ones are: into groups, slices, chunks and pieces of the weights."""
    draw = data.draw
    kind = draw(st.sampled_from([LSTM, GRU, RNN, PeepholeLSTM, EveryOperation]))
    inputs, hidden = draw(st.integers(1, 70)), draw(st.integers(2, 75))
    time, batch = draw(st.integers(1, 14)), draw(st.integers(1, 15))
    projected = kind is PeepholeLSTM and draw(st.booleans())
    groups, slices = draw(st.integers(1, min(batch, 2))), draw(st.integers(1, 3))
    ours, right = with_reference(kind, inputs, hidden, proj_size=projected * (hidden // 2))
    lengths = draw(
        st.lists(st.sampled_from([1, time // 2 + 1, time]), min_size=batch, max_size=batch)
    )
    x = pack_padded_sequence(leaf(time, batch, inputs), lengths, enforce_sorted=False)
    expected = outputs_and_gradients(right, x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(team, "_groups_and_slices", lambda *_: (groups, slices))
        patch.setattr(team, "CACHED_WEIGHTS", draw(st.sampled_from([0, 1 << 30])))
        for module in (cpu, job):
            patch.setattr(module, "workspace", lambda like, size: like.new_full((size,), torch.nan))
        patch.setattr(cpu, "job_for", job.Job)
        # With too few threads, one of them does every group's work.
        torch.set_num_threads(draw(st.sampled_from([groups * slices] * 3 + [1])))
        with trace(ours) as steps:
            found = outputs_and_gradients(ours, x)
        with torch.no_grad():
            inferred = tensors(ours(x))
        torch.set_num_threads(1)
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=1e-12)
    torch.testing.assert_close(inferred, expected[: len(inferred)], atol=1e-10, rtol=1e-12)
    torch.testing.assert_close(steps["l0"].values["h"].sum(), expected[0].sum())


@pytest.mark.parametrize(
    "shape",
    [(40, 33, 300, 20), (3, 2, 700, 530), (130, 9, 5, 290), (2, 600, 3, 40), (700, 1, 2, 100)],
)
@pytest.mark.parametrize("kind", [LSTM, GRU])
def test_large_sizes_on_two_threads(kind, shape):
    layers, x = twins(kind, *shape[2:], engine="compiled"), leaf(*shape[:3])
    expected = outputs_and_gradients(layers[1], x)
    torch.set_num_threads(2)
    torch.testing.assert_close(outputs_and_gradients(layers[0], x), expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_thread_count_may_change_before_backward(before, after):
    (ours, theirs), x = twins(LSTM, 16, 32, engine="compiled"), leaf(30, 24, 16)
    expected = torch.autograd.grad(weighted_sum(tensors(theirs(x))), x)
    torch.set_num_threads(before)
    loss = weighted_sum(tensors(ours(x)))
    torch.set_num_threads(after)
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected, atol=1e-10, rtol=0)


def test_concurrent_callers_and_live_graphs_share_no_memory():
    ours, theirs = twins(LSTM, 16, 32, engine="compiled")
    xs = [leaf(30, 24, 16) for _ in range(8)]
    expected = [torch.autograd.grad(theirs(x)[0].sum(), x) for x in xs]
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(lambda x: ours(x)[0].sum(), xs))
        found = list(pool.map(torch.autograd.grad, losses, xs))
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=0)


def test_idle_buffers_do_not_pile_up():
    memory.release()
    layer = GRU(4, 64, engine="compiled")
    for steps in range(20, 400, 20):
        layer(torch.randn(steps, 8, 4))[0].sum().backward()
    assert 0 < len(memory._reused) <= 3


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1, 30, 1e6])
@pytest.mark.parametrize("shape", [(200, 16, 8, 50), (10, 4, 300, 600)])
@pytest.mark.parametrize("kind", [LSTM, GRU, RNN])
def test_float32_is_as_exact_as_torchs(kind, shape, scale):
    ours, theirs = twins(kind, *shape[2:], bias=scale >= 1, engine="compiled", dtype=torch.float32)
    x = (scale * torch.randn(shape[:3])).requires_grad_()
    right = outputs_and_gradients(deepcopy(theirs).double(), x.double())
    errors = (relative_errors(outputs_and_gradients(layer, x), right) for layer in (ours, theirs))
    for our_error, their_error in zip(*errors, strict=True):
        assert our_error <= max(4 * their_error, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("step", "step_backward"),
    [
        (lambda a_h: a_h.sigmoid(), lambda dh, h: dh * h * (1 - h)),
        (lambda a_h: a_h.tanh(), lambda dh, h: dh * (1 - h * h)),
        (lambda a_h: a_h.exp(), lambda dh, h: dh * h),
        (lambda a_h: a_h.log(), None),
        (lambda a_h: a_h.log1p(), None),
        (lambda a_h: torch.nn.functional.logsigmoid(a_h), None),
    ],
)
def test_functions_keep_their_relative_precision(step, step_backward, dtype):
    equations = Equations(step, step_backward, gates=("h",), returns=("h",))
    layer = type("Own", (RecurrentLayer,), {"equations": equations})(
        1, 1, bias=False, engine="compiled", dtype=dtype
    )
    torch.nn.init.ones_(layer.weight_ih_l0)
    sizes = torch.cat(
        [
            torch.logspace(-30, 30, 999),
            torch.linspace(0, 800, 9999),
            torch.tensor([torch.inf, torch.nan]),
        ]
    )
    x, limits = torch.cat([sizes, -sizes]).to(dtype), torch.finfo(dtype)
    found, right = layer(x[None, :, None])[0].flatten(), step(x.double()).to(dtype)
    torch.testing.assert_close(found, right, rtol=3 * limits.eps, atol=limits.tiny, equal_nan=True)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["x", "weight_hh_l0", "bias_ih_l0"])
@pytest.mark.parametrize(
    ("kind", "options"), [(LSTM, {}), (GRU, {}), (RNN, {"nonlinearity": "relu"})]
)
def test_non_finite_values_spread_as_in_torch(kind, options, where, bad):
    layers, x = twins(kind, 3, 21, engine="compiled", **options), leaf(5, 3, 3)
    for layer in layers:
        (x if where == "x" else getattr(layer, where)).data.view(-1)[20] = bad
    found, expected = (outputs_and_gradients(layer, x) for layer in layers)
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_new_sizes_and_numbers_never_compile_and_an_edit_always_counts():
    settings = {"slope": 1.5}
    equations = replace(
        RNN.equations,
        step=lambda a_h: torch.tanh(settings["slope"] * a_h),
        step_backward=lambda dh, h: settings["slope"] * dh * (1 - h**2),
    )
    layers = with_reference(type("Own", (RecurrentLayer,), {"equations": equations}), 3, 4)
    assert_same(*layers, leaf(5, 2, 3))
    loaded = len(jit._LOADED)
    assert_same(*layers, leaf(9, 7, 3))
    assert len(jit._LOADED) == loaded
    settings["slope"] = 0.7
    assert_same(*layers, leaf(9, 7, 3))
    assert len(jit._LOADED) == loaded


@pytest.mark.parametrize(
    "name", ["weight_ih_l0", "weight_hh_l0", "bias_hh_l0", "weight_hr_l0", "p_f_l0"]
)
def test_a_weight_of_the_wrong_shape_is_refused(name):
    layer = PeepholeLSTM(3, 4, proj_size=2, engine="compiled")
    getattr(layer, name).data = getattr(layer, name).data[..., :1]
    with pytest.raises(RuntimeError, match="expected a parameter of shape"):
        layer(torch.randn(5, 2, 3))


def test_a_change_of_dtype_before_backward_is_refused():
    layer = GRU(3, 4, engine="compiled")
    output, _ = layer(torch.randn(5, 2, 3))
    layer.half()
    with pytest.raises(RuntimeError, match="dtype changed"):
        output.sum().backward()


def test_a_cell_that_cannot_be_compiled():
    equations = replace(
        RNN.equations, step=lambda a_h: a_h.atan(), step_backward=lambda dh, a_h: dh / (1 + a_h**2)
    )
    ours, right = with_reference(type("Own", (RecurrentLayer,), {"equations": equations}), 3, 4)
    with pytest.raises(UserError, match="uses atan"):
        ours(leaf(5, 2, 3))
    ours.engine = "auto"
    assert_same(ours, right, leaf(5, 2, 3))
    assert ours.engine_used == "manual"


SCRIPT = """
import torch, helper
from handgrad.models import Equations, RecurrentLayer
class Own(RecurrentLayer):
    equations = Equations(
        lambda a_h: helper.f(a_h), lambda dh: helper.f(dh), gates=("h",), returns=("h",)
    )
layer = Own(1, 1, bias=False, engine="compiled")
print(round((layer(torch.ones(1, 1))[0] / layer.weight_ih_l0).item()))
"""


@pytest.mark.long
def test_disk_cache_is_used_but_sees_an_edit_in_another_file(tmp_path):
    def run(factor):
        Path("helper.py").write_text(f"def f(x): return {' + '.join(['x'] * factor)}")
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        result = subprocess.run(
            [sys.executable, "-B", "-c", SCRIPT], env=env, capture_output=True, text=True
        )
        return result.stdout.strip(), result.stderr.count("compiling")

    assert [run(2), run(2), run(3)] == [("2", 3), ("2", 0), ("3", 1)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "+sse2")]
)
def test_narrower_vectors(name, features):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs an x86 processor with AVX2")
    env = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        "sharing or precision or large",
    ]
    result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
@pytest.mark.parametrize("kind", [LSTM, GRU, RNN])
def test_checkpointing_may_repeat_the_call_on_other_threads(kind, before, after):
    (ours, theirs), x = twins(kind, 16, 48, engine="compiled"), leaf(30, 24, 16)
    expected = torch.autograd.grad(weighted_sum([theirs(x)[0]]), [x, *theirs.parameters()])
    torch.set_num_threads(before)
    loss = weighted_sum([checkpoint(ours, x, use_reentrant=False)[0]])
    torch.set_num_threads(after)
    found = torch.autograd.grad(loss, [x, *ours.parameters()])
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=0)


def test_a_gradient_that_is_a_negative_view_keeps_its_sign():
    layers, x = twins(LSTM, 3, 4, engine="compiled"), leaf(5, 2, 3)
    incoming = [torch._neg_view(torch.randn_like(y)) for y in tensors(layers[1](x))]
    found, expected = (torch.autograd.grad(tensors(m(x)), x, incoming) for m in layers)
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_replaced(monkeypatch, tmp_path, suffix):
    def kernel(address):
        pass

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    jit.compiled(kernel)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:40])
    assert jit.compiled(kernel)
    jit.compiled(kernel)
    jit.compiled(kernel)
    assert jit._LOADED[-1].cache_hits == 1
