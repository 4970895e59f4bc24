"""A copy of any model with torch.nn's layers in place of handgrad's, and the same weights."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from handgrad.models import layers
from handgrad.models.data_shape import DataShape
from handgrad.models.recurrent.conversion import replace_all, revert

TWINS: dict[type, Callable[[Any], nn.Module]] = {
    layers.Linear: lambda m: nn.Linear(m.in_features, m.out_features, m.bias is not None),
    layers.Conv2d: lambda m: nn.Conv2d(
        m.in_channels, m.out_channels, m.kernel_size, m.stride, m.padding, bias=m.bias is not None
    ),
    layers.Embedding: lambda m: nn.Embedding(m.num_embeddings, m.embedding_dim),
    layers.MaxPool2d: lambda m: nn.MaxPool2d(m.kernel_size, m.stride),
    layers.AvgPool2d: lambda m: nn.AvgPool2d(m.kernel_size, m.stride),
    layers.Dropout: lambda m: nn.Dropout(m.p),
    layers.Sigmoid: lambda m: nn.Sigmoid(),
    layers.Tanh: lambda m: nn.Tanh(),
    layers.ReLU: lambda m: nn.ReLU(),
    layers.LeakyReLU: lambda m: nn.LeakyReLU(m.negative_slope),
    layers.ELU: lambda m: nn.ELU(m.alpha),
}


@torch.no_grad()
def torch_twin(model: nn.Module, data_shape: DataShape) -> nn.Module:
    """In float32 and evaluation mode."""
    twin = revert(deepcopy(model).float().eval())
    on_images: set[nn.Module] = set()  # torch.nn has a batch norm for each number of dimensions

    def note(module: nn.Module, inputs: Any) -> None:
        on_images.update([module] if inputs[0].dim() == 4 else [])

    norms = [module for module in twin.modules() if isinstance(module, layers.BatchNorm)]
    for norm in norms:
        norm.register_forward_pre_hook(note)
    twin(*data_shape.example(2))

    def replace(module: Any) -> nn.Module:
        new: nn.Module
        if isinstance(module, layers.BatchNorm):
            kind = nn.BatchNorm2d if module in on_images else nn.BatchNorm1d
            new = kind(module.num_features, module.eps, module.momentum)
        elif type(module) in TWINS:
            new = TWINS[type(module)](module)
        else:
            return module
        new.load_state_dict(module.state_dict())
        return new

    return replace_all(twin, replace, {}).eval()
