"""The inner lists of torch.nn's modules, for layers that stand in for one, or compile one."""

from copy import copy
from typing import Any

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.weight_norm import WeightNorm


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


def has_hook_that_matters(module: nn.Module) -> bool:
    """Whether a hook runs at each of a module's calls. No public function lists them.

    The hooks of `weight_norm` and of pruning only compute a weight, the same at every call.
    """
    if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    hooks = module._forward_pre_hooks.values()
    return not all(isinstance(hook, WeightNorm | BasePruningMethod) for hook in hooks)


def has_global_hooks() -> bool:
    """Whether a hook runs at every call of every module."""
    hooks = nn.modules.module
    forward = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    return bool(forward or hooks._global_backward_hooks or hooks._global_backward_pre_hooks)
