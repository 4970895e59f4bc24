"""From handgrad's layers to torch.nn's. Each layer's class names its equal there as `twin`."""

import inspect
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from handgrad.models import layers, textbook_models
from handgrad.models.data_shape import DataShape
from handgrad.models.layers.operation import Layer
from handgrad.models.recurrent.conversion import replace_all, revert
from handgrad.models.sequence import SequenceModel
from handgrad.models.textbook_twins import torch_network, torch_weights

LAYERS: list[type[Layer]] = [kind for kind in vars(layers).values() if hasattr(kind, "twin")]


def with_ours(*kinds: type[nn.Module]) -> tuple[Any, ...]:
    """These classes of torch.nn, and handgrad's layers that equal them, for `isinstance`."""
    return *kinds, *(ours for ours in LAYERS if ours.twin in kinds)


@torch.no_grad()
def torch_twin(model: nn.Module, data_shape: DataShape) -> nn.Module:
    """A copy of any model with torch.nn's layers in place of handgrad's, and the same weights.

    It is in float32 and in evaluation mode.
    """
    twin = revert(deepcopy(model).float().eval())
    twin = without_textbook_pages(twin)
    on_vectors = _batch_norms_on_vectors(twin, data_shape)

    def replace(module: Any) -> nn.Module:
        if type(module) not in LAYERS and not isinstance(module, layers.BatchNorm):
            return module
        kind = nn.BatchNorm1d if module in on_vectors else module.twin
        new = kind(**_arguments_for(kind, module))
        new.load_state_dict(module.state_dict())
        return new

    return replace_all(twin, replace).eval()


def without_textbook_pages(model: nn.Module) -> nn.Module:
    """Puts torch.nn's layers, with the same weights, in the place of a textbook network."""

    def from_page(page: nn.Module) -> nn.Module:
        network = torch_network(page, batch_first=True)
        network.load_state_dict(torch_weights(page, network))
        return network

    for module in list(model.modules()):
        if isinstance(module, textbook_models.FeedForwardModel):
            module.network = from_page(module.network)
    if isinstance(model, textbook_models.RecurrentModel):
        recurrent, output = from_page(model.recurrent), model.output
        model = SequenceModel(model.reader, recurrent, output.out_features, model.every_step)
        model.output = output
    return model.eval()


def _arguments_for(kind: type[nn.Module], layer: Layer) -> dict[str, Any]:
    """A layer keeps each of its settings under the name that torch.nn's constructor gives it."""
    names = inspect.signature(kind).parameters
    arguments = {name: vars(layer)[name] for name in names if name in vars(layer)}
    if "bias" in names:
        arguments["bias"] = layer.bias is not None
    return arguments


def _batch_norms_on_vectors(model: nn.Module, data_shape: DataShape) -> set[nn.Module]:
    """torch.nn has one batch norm for vectors and another for images, so we try the model out."""
    on_vectors: set[nn.Module] = set()

    def note(module: nn.Module, inputs: Any) -> None:
        if inputs[0].dim() < 4:
            on_vectors.add(module)

    for module in model.modules():
        if isinstance(module, layers.BatchNorm):
            module.register_forward_pre_hook(note)
    model(*data_shape.example(2))
    return on_vectors
