import os
import platform
import subprocess
import sys

import pytest
import torch

from handgrad.private_apis.torch_devices import (
    can_skip_steps,
    onednn_has_bfloat16,
    skip_graph_capture_check,
    skip_steps_while,
)

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@needs_onednn
def test_an_lstm_runs_in_bfloat16_where_onednn_says_so():
    supported = onednn_has_bfloat16()
    assert isinstance(supported, bool)
    with torch.backends.mkldnn.flags(supported, allow_tf32=None), torch.autocast("cpu"):
        outputs, _ = torch.nn.LSTM(4, 8)(torch.randn(5, 3, 4))
    assert outputs.isfinite().all()


@needs_onednn
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="AVX2 is x86's")
def test_onednn_has_no_bfloat16_with_avx2_alone():
    code = "import handgrad.private_apis.torch_devices as d; print(d.onednn_has_bfloat16())"
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=limited).strip() == b"False"


@pytest.mark.skipif(
    not hasattr(torch.optim.Optimizer, "_accelerator_graph_capture_health_check")
    and torch.__version__ < "2.14",
    reason="this earlier torch has another name for the check, and keeps making it",
)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_a_step_no_longer_looks_for_an_accelerator(monkeypatch, kind):
    weight = torch.nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer = kind([weight])
    searches = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: searches.append(1))
    optimizer.step()
    assert searches
    searches.clear()
    skip_graph_capture_check(optimizer)
    optimizer.step()
    assert not searches


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_a_fused_optimizer_skips_steps_while_the_flag_is_up(kind):
    weight, flag = torch.nn.Parameter(torch.ones(3)), torch.zeros(())
    assert not can_skip_steps(kind([weight]))
    optimizer = kind([weight], lr=0.5, fused=True)
    assert can_skip_steps(optimizer)
    skip_steps_while(optimizer, flag)
    weight.grad = torch.ones(3)
    optimizer.step()
    after_one_step = weight.tolist()
    assert after_one_step == pytest.approx([0.5] * 3, abs=0.01)
    flag.fill_(1)
    weight.grad.fill_(torch.nan)
    optimizer.step()
    assert weight.tolist() == after_one_step
