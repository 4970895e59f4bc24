"""A model layer by layer, found by passing one example through it."""

from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from handgrad.models.around_cells import modules_outside_cells
from handgrad.models.data_shape import DataShape, Shape
from handgrad.models.receptive import receptive_field
from handgrad.models.recurrent.plain import Recurrent
from handgrad.models.textbook_models import FeedForwardModel
from handgrad.models.twins import without_textbook_pages


class LayerSummary(NamedTuple):
    name: str
    kind: str
    shape: Shape  # of its output, for one example
    parameters: int
    field: tuple[int, ...]  # empty unless it is a convolution or pooling


@torch.no_grad()
def summarise(model: nn.Module, data_shape: DataShape) -> list[LayerSummary]:
    """The innermost layers in the order that they run. Leaves the model in evaluation mode."""
    if any(isinstance(module, FeedForwardModel) for module in model.modules()):
        model = without_textbook_pages(deepcopy(model))  # its torch.nn twin has a module per layer
    fields, layers = receptive_field(model), []

    def note(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        shape = tuple(output.data.shape if isinstance(output, PackedSequence) else output.shape[1:])
        parameters = sum(parameter.numel() for parameter in layer.parameters())
        layers.append(
            LayerSummary(name, type(layer).__name__, shape, parameters, fields.get(name, ()))
        )

    innermost = [
        (name, layer)
        for name, layer in modules_outside_cells(model).items()
        if isinstance(layer, Recurrent) or not list(layer.children())
    ]
    hooks = [layer.register_forward_hook(partial(note, name)) for name, layer in innermost]
    x, *others = data_shape.example(2)
    model.eval()(x[1:], *(other[1:] for other in others))  # the longer of the two
    for hook in hooks:
        hook.remove()
    return layers
