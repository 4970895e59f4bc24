"""Counting parameters: dense layers, convolutions and recurrent layers"""

from typing import Annotated

import torch
from torch import nn

from handgrad.errors import UserError
from handgrad.lessons.page import Page
from handgrad.models import GRU, LSTM, MLP, RNN, LeNet
from handgrad.models.layers import Conv2d, Linear


def count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def by_layer(model: nn.Module) -> list[tuple[str, str, int]]:
    return [
        (name.removesuffix(".linear"), "×".join(map(str, layer.weight.shape)), count(layer))
        for name, layer in model.named_modules()
        if isinstance(layer, Linear | Conv2d)
    ]


def explain(
    page: Page, widths: tuple[Annotated[int, 1, 10**8], ...] = (784, 16, 16, 10),
    pixels: Annotated[int, 1, 10**9] = 12_000_000, hidden: Annotated[int, 1, 10**5] = 64,
) -> None:  # fmt: skip
    if len(widths) < 2:
        raise UserError("widths takes the input's and the output's at least, such as [784,10]")
    with torch.device("meta"):  # shapes without memory
        mlp, lenet = MLP(widths[0], widths[1:-1], widths[-1]), LeNet()
        page.say(
            "A dense layer has a weight for each input and output, and a bias for each output."
        )
        page.table(
            ["MLP", "weights", "MLP's parameters"], [*by_layer(mlp), ("total", "", count(mlp))]
        )
        page.say(
            f"That does not scale to a photograph of {pixels:,} RGB pixels. A kernel is "
            "shared by all of them."
        )
        page.show(
            f"weights into {widths[1]} dense units", Linear(3 * pixels, widths[1]).weight.numel()
        )
        page.show(f"weights in {widths[1]} kernels of 5×5", Conv2d(3, widths[1], 5).weight.numel())
        page.table(
            ["LeNet-5", "weights", "LeNet's parameters"],
            [*by_layer(lenet), ("total", "", count(lenet))],
        )
        page.say(
            "A recurrent layer shares its weights over time, so the length is not in its count: "
            "gates × hidden × (inputs + hidden + 2), with torch.nn's two biases. Here the "
            "candidate counts as a gate, and so does the RNN's one tanh. For 28 inputs:"
        )
        layers = [kind(28, hidden) for kind in (RNN, GRU, LSTM)]
        page.table(
            ["layer", "gates", "parameters"],
            [(type(m).__name__, len(m.equations.gates), count(m)) for m in layers],
        )
