"""The feed-forward layers and losses, each beside its torch.nn twin."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from handgrad.checks.options import Options
from handgrad.checks.subject import Subject, Tensors
from handgrad.errors import UserError
from handgrad.models import layers


class Pairing(NamedTuple):
    ours: type[nn.Module]
    twin: type[nn.Module]
    arguments: Callable[[Options], tuple[Any, ...]] = lambda options: ()
    images: bool = False


def _window(options: Options) -> tuple[int, int]:
    return options.kernel_size, options.stride


PAIRINGS = {
    "linear": Pairing(layers.Linear, nn.Linear, lambda o: (o.input_size, o.hidden_size)),
    "conv": Pairing(
        layers.Conv2d,
        nn.Conv2d,
        lambda o: (o.input_size, o.hidden_size, *_window(o), o.padding),
        True,
    ),
    "max_pool": Pairing(layers.MaxPool2d, nn.MaxPool2d, _window, images=True),
    "average_pool": Pairing(layers.AvgPool2d, nn.AvgPool2d, _window, images=True),
    "batch_norm": Pairing(layers.BatchNorm, nn.BatchNorm2d, lambda o: (o.input_size,), images=True),
    "dropout": Pairing(layers.Dropout, nn.Dropout, lambda o: (o.dropout or 0.5,)),
    "sigmoid": Pairing(layers.Sigmoid, nn.Sigmoid),
    "tanh": Pairing(layers.Tanh, nn.Tanh),
    "relu": Pairing(layers.ReLU, nn.ReLU),
    "leaky_relu": Pairing(layers.LeakyReLU, nn.LeakyReLU),
    "elu": Pairing(layers.ELU, nn.ELU),
    "cross_entropy": Pairing(layers.CrossEntropyLoss, nn.CrossEntropyLoss),
    "squared_error": Pairing(layers.MSELoss, nn.MSELoss),
}


def subject(name: str, engine: str, options: Options) -> Subject:
    pairing = PAIRINGS[name]
    if pairing.images and options.kernel_size > options.image_size:
        raise UserError("--kernel-size cannot exceed --image-size")
    if name == "dropout" and options.device != "cpu":
        raise UserError("dropout masks equal torch.nn's only on the CPU: use --device cpu")
    keywords = {"bias": False} if options.no_bias and name in ("linear", "conv") else {}
    ours = pairing.ours(*pairing.arguments(options), **keywords, engine=engine)
    twin = pairing.twin(*pairing.arguments(options), **keywords)
    for parameter in ours.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # batch norm's 1 and 0 would hide slips
    twin.load_state_dict(ours.state_dict())
    sides = (options.image_size,) * 2 if pairing.images else ()
    inputs = {"input": torch.randn(options.batch, options.input_size, *sides)}
    if name == "cross_entropy":
        inputs["target"] = torch.randint(options.input_size, (options.batch,))
    if name == "squared_error":
        inputs["target"] = torch.randn_like(inputs["input"])
    return Subject(ours, twin, inputs, _call)


def _call(module: nn.Module, inputs: Tensors) -> Tensors:
    return {"output": module(*inputs.values())}
