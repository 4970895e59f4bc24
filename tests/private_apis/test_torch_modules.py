import pytest
import torch
from torch import nn

from handgrad.private_apis.torch_modules import (
    has_global_hooks,
    has_hook_that_matters,
    list_recurrent_weights,
    take_over,
)


def test_listed_weights_are_those_that_torch_reports():
    layer = nn.GRU(2, 3)
    list_recurrent_weights(layer, [["weight_hh_l0", "bias_ih_l0"]])
    ((first, second),) = layer.all_weights
    assert first is layer.weight_hh_l0
    assert second is layer.bias_ih_l0


def test_a_module_takes_over_weights_mode_and_hooks():
    old, new, calls = nn.GRU(2, 3).eval(), nn.GRU(2, 3), []
    handle = old.register_forward_hook(lambda module, *_: calls.append(module))
    take_over(new, old)
    x = torch.randn(4, 2)
    assert torch.equal(new(x)[0], old(x)[0])
    assert new.weight_hh_l0 is old.weight_hh_l0
    assert not new.training
    handle.remove()
    new(x)
    assert calls == [new, old]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_hooks_are_noticed_but_not_that_of_weight_norm():
    module = nn.utils.weight_norm(nn.Linear(2, 2))
    assert not has_hook_that_matters(module)
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        with getattr(module, f"register_{kind}_hook")(print):
            assert has_hook_that_matters(module)
        assert not has_global_hooks()
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert has_global_hooks()
