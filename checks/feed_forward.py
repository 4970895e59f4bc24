"""The feed-forward layers and losses, each beside its torch.nn twin."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from handgrad.checks.options import Options
from handgrad.checks.subject import Subject, Tensors
from handgrad.errors import UserError
from handgrad.models import layers
from handgrad.models.layers.operation import Layer


class Recipe(NamedTuple):
    """How to make a layer for a comparison. Its twin takes the same arguments."""

    kind: type[Layer]
    arguments: Callable[[Options], tuple[Any, ...]] = lambda options: ()
    takes_images: bool = False


def _sizes(options: Options) -> tuple[int, ...]:
    return options.input_size, options.hidden_size


def _window(options: Options) -> tuple[int, ...]:
    return options.kernel_size, options.stride


def _convolution(options: Options) -> tuple[int, ...]:
    return *_sizes(options), *_window(options), options.padding


LAYERS = {
    "linear": Recipe(layers.Linear, _sizes),
    "embedding": Recipe(layers.Embedding, _sizes),
    "conv": Recipe(layers.Conv2d, _convolution, takes_images=True),
    "max_pool": Recipe(layers.MaxPool2d, _window, takes_images=True),
    "average_pool": Recipe(layers.AvgPool2d, _window, takes_images=True),
    "batch_norm": Recipe(
        layers.BatchNorm, lambda options: (options.input_size,), takes_images=True
    ),
    "dropout": Recipe(layers.Dropout, lambda options: (options.dropout or 0.5,)),
    "sigmoid": Recipe(layers.Sigmoid),
    "tanh": Recipe(layers.Tanh),
    "relu": Recipe(layers.ReLU),
    "leaky_relu": Recipe(layers.LeakyReLU),
    "elu": Recipe(layers.ELU),
    "cross_entropy": Recipe(layers.CrossEntropyLoss),
    "squared_error": Recipe(layers.MSELoss),
}


def subject(name: str, engine: str, options: Options) -> Subject:
    recipe = LAYERS[name]
    if recipe.takes_images and options.kernel_size > options.image_size:
        raise UserError("--kernel-size cannot exceed --image-size")
    if name == "dropout" and options.device != "cpu":
        raise UserError("dropout masks equal torch.nn's only on the CPU: use --device cpu")
    keywords = {"bias": False} if options.no_bias and name in ("linear", "conv") else {}
    ours = recipe.kind(*recipe.arguments(options), **keywords, engine=engine)
    twin = recipe.kind.twin(*recipe.arguments(options), **keywords)
    for parameter in ours.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # batch norm's 1 and 0 would hide slips
    twin.load_state_dict(ours.state_dict())
    sides = (options.image_size, options.image_size) if recipe.takes_images else ()
    inputs = {"input": torch.randn(options.batch, options.input_size, *sides)}
    if name == "embedding":
        inputs["input"] = torch.randint(options.input_size, (options.batch, options.steps))
    if name == "cross_entropy":
        inputs["target"] = torch.randint(options.input_size, (options.batch,))
    if name == "squared_error":
        inputs["target"] = torch.randn_like(inputs["input"])
    return Subject(ours, twin, inputs, _call)


def _call(module: nn.Module, inputs: Tensors) -> Tensors:
    return {"output": module(*inputs.values())}
