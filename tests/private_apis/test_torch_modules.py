import torch
from torch import nn

from handgrad.private_apis.torch_modules import list_recurrent_weights, take_over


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
