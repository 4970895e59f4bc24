"""The inner lists of torch.nn's modules, which a layer needs to stand in for one of them."""

from copy import copy
from typing import Any

from torch import nn


def list_recurrent_weights(layer: nn.RNNBase, names: list[list[str]]) -> None:
    """Fill the lists that `nn.RNNBase` keeps of its weights, given each direction's names.

    Its constructor would do so, but it would also make weights for torch.nn's own three cells.
    `all_weights`, `.to()` and much initialisation code read these lists.
    """
    layer._all_weights = names
    layer._flat_weights_names = [name for direction in names for name in direction]
    layer._init_flat_weights()


def take_over(new: nn.Module, old: nn.Module) -> None:
    """Give `new` the very parameters, buffers, submodules, hooks and mode that `old` has.

    No public function lists a module's hooks. They stay shared, so that their handles still work.
    """
    for name in vars(nn.Module()):
        value: Any = vars(old)[name]
        if name in ("_parameters", "_buffers", "_modules"):
            value = copy(value)
        vars(new)[name] = value
    if isinstance(new, nn.RNNBase):
        new._init_flat_weights()  # its list still holds the weights that it was made with
