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
    """Each dense or convolutional layer's name, the shape of its weights, and its parameters."""
    return [
        (name.removesuffix(".linear"), "×".join(map(str, layer.weight.shape)), count(layer))
        for name, layer in model.named_modules()
        if isinstance(layer, Linear | Conv2d)
    ]


def explain(
    page: Page,
    widths: tuple[Annotated[int, 1, 10**8], ...] = (784, 16, 16, 10),
    pixels: Annotated[int, 1, 10**9] = 12_000_000,
    hidden: Annotated[int, 1, 10**5] = 64,
) -> None:
    if len(widths) < 2:
        raise UserError("widths takes the input's and the output's at least, such as [784,10]")
    # Tensors on the meta device have shapes but take no memory, so any size can be counted.
    with torch.device("meta"):
        mlp = MLP(widths[0], widths[1:-1], widths[-1])
        dense = Linear(3 * pixels, widths[1])
        convolution = Conv2d(3, widths[1], 5)
        lenet = LeNet()
        recurrent = [kind(28, hidden) for kind in (RNN, GRU, LSTM)]

    page.say(
        "This lesson counts the parameters of three kinds of layer. A dense layer has one weight "
        "for each pair of an input and an output, and one bias for each output. The table lists "
        "the layers of an MLP, with the shape of their weights as outputs × inputs."
    )
    page.table(["MLP", "weights", "MLP's parameters"], [*by_layer(mlp), ("total", "", count(mlp))])

    page.say(
        f"Dense layers grow with their input. On a photograph of {pixels:,} pixels, each with a "
        "red, a green and a blue value, every unit needs three weights for every pixel. A "
        "convolution uses the same small kernel all over the image, so its size does not depend "
        "on the number of pixels."
    )
    page.show(f"weights into {widths[1]} dense units", dense.weight.numel())
    page.show(f"weights in {widths[1]} kernels of 5×5", convolution.weight.numel())

    page.say(
        "LeNet-5 has both kinds of layer. The shape of a convolution's weights is output channels "
        "× input channels × height × width."
    )
    rows = [*by_layer(lenet), ("total", "", count(lenet))]
    page.table(["LeNet-5", "weights", "LeNet's parameters"], rows)

    page.say(
        "A recurrent layer uses the same weights at every time step, so its size does not depend "
        "on the length of the sequence. In each gate, every hidden unit has a weight for each "
        "input, a weight for each hidden unit and, as in torch.nn, two biases:"
    )
    page.formula("parameters = gates × hidden × (inputs + hidden + 2)")
    page.say(
        "In this count, the candidate of a GRU or an LSTM is a gate too, and so is the RNN's "
        f"single tanh. The table is for 28 inputs and {hidden} hidden units."
    )
    page.table(
        ["layer", "gates", "parameters"],
        [(type(layer).__name__, len(layer.equations.gates), count(layer)) for layer in recurrent],
    )
