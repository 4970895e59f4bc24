"""torch's private names still mean what measuring gradients takes them to mean."""

import pytest
import torch

from handgrad.private_apis.torch_gradients import (
    base_of,
    edit_count,
    float64_norms,
    is_still_scaled,
)


def test_norms_are_summed_in_float64():
    sizes = [1e-30, 1.0, 1e30]
    norms = float64_norms([torch.full((2, 2), size) for size in sizes])
    assert norms.dtype == torch.float64
    assert norms.tolist() == pytest.approx([2 * size for size in sizes], rel=1e-6, abs=0)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("clip", [torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_])
def test_clipping_counts_as_an_edit_and_reading_does_not(clip, foreach):
    weight = torch.nn.Parameter(torch.zeros(3))
    weight.grad = torch.ones(3)
    before = edit_count(weight.grad)
    weight.grad.norm()
    assert edit_count(weight.grad) == before
    clip([weight], 0.5, foreach=foreach)
    assert edit_count(weight.grad) > before


def test_a_base_keeps_its_hook_when_its_view_is_edited():
    base = torch.ones(6, requires_grad=True) * 2
    view = base.view(2, 3)
    assert base_of(base) is None
    assert base_of(view) is base
    received = []
    base_of(view).register_hook(received.append)
    view.mul_(5).sum().backward()
    assert received[0].tolist() == [5] * 6


def test_gradients_are_scaled_until_the_scaler_unscales_them():
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer = torch.optim.SGD([weight], 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    for _ in range(2):
        optimizer.zero_grad()
        scaler.scale(weight).backward()
        assert is_still_scaled(scaler, optimizer)
        assert weight.grad == 8
        scaler.unscale_(optimizer)
        assert not is_still_scaled(scaler, optimizer)
        assert weight.grad == 1
        scaler.step(optimizer)
        scaler.update()
    assert not is_still_scaled(torch.amp.GradScaler("cpu", enabled=False), optimizer)
