"""Starting weights for feed-forward layers."""

from collections.abc import Callable
from math import sqrt

import torch
from torch import Tensor

from handgrad.errors import choose

# The standard deviation of a weight, from the number of inputs and outputs that each unit has.
DEVIATIONS: dict[str, Callable[[int, int], float]] = {
    "zeros": lambda fan_in, fan_out: 0.0,  # a layer's units stay identical for ever
    "normal": lambda fan_in, fan_out: 1.0,  # signals grow by √fan_in at every layer
    "xavier": lambda fan_in, fan_out: sqrt(2 / (fan_in + fan_out)),  # balances both passes
    "kaiming": lambda fan_in, fan_out: sqrt(2 / fan_in),  # makes up for the half that ReLU drops
}


@torch.no_grad()
def initialise_(W: Tensor, b: Tensor | None, scheme: str) -> None:
    """Draw W, of shape (out, in, ...), from the named normal distribution, and set b to zero."""
    deviation = choose("initialisation", scheme, DEVIATIONS)
    W.normal_(0, deviation(W[0].numel(), W[:, 0].numel()))
    if b is not None:
        b.zero_()


@torch.no_grad()
def torch_default_(W: Tensor, b: Tensor | None) -> None:
    """What torch.nn's linear and convolution layers start from: uniform within ±1/√fan_in."""
    bound = 1 / sqrt(W[0].numel())
    W.uniform_(-bound, bound)
    if b is not None:
        b.uniform_(-bound, bound)
