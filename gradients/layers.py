"""What a layer's weights and output say about its health."""

from dataclasses import dataclass, replace
from itertools import chain
from math import hypot, sqrt

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from handgrad.gradients.history import Layer
from handgrad.gradients.statistics import norms
from handgrad.models import layers

WEIGHTED = (layers.Linear, layers.Conv2d, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
RELUS, SIGMOIDS, TANHS = (
    (layers.ReLU, nn.ReLU),
    (layers.Sigmoid, nn.Sigmoid),
    (layers.Tanh, nn.Tanh),
)
ACTIVATIONS = (
    *RELUS,
    *SIGMOIDS,
    *TANHS,
    layers.LeakyReLU,
    layers.ELU,
    nn.LeakyReLU,
    nn.ELU,
    nn.GELU,
    nn.SiLU,
)

FLAT = 0.04  # a value is saturated where f′ is below this share of its largest
LEAST_EXAMPLES = 16  # with fewer, a live ReLU is too often off for all of them
MOST_COMPARED = 128  # units


@dataclass
class View:
    """A layer as one process saw it, on its share of the batch."""

    layer: Layer
    values: int
    peaks: Tensor | None = None  # for ReLUs, each unit's largest output


def merged(processes: list[list[View]], loss_scale: float) -> list[Layer]:
    """Each layer as one process would have seen it on the whole batch."""
    by_name: dict[str, list[View]] = {}
    for view in chain.from_iterable(processes):
        by_name.setdefault(view.layer.name, []).append(view)
    return [_merged(views, loss_scale) for views in by_name.values()]


def _merged(views: list[View], loss_scale: float) -> Layer:
    values = sum(view.values for view in views)
    shares = [(view.values / values, view.layer) for view in views]
    layer = replace(views[0].layer, mean=sum(share * part.mean for share, part in shares))
    layer.std = hypot(
        *(sqrt(share) * hypot(part.std, part.mean - layer.mean) for share, part in shares)
    )
    if layer.delta is not None:
        layer.delta = hypot(*(part.delta or 0 for _, part in shares)) / loss_scale
    if layer.saturated is not None:
        layer.saturated = sum(share * (part.saturated or 0) for share, part in shares)
    peaks = [view.peaks for view in views if view.peaks is not None]
    if peaks:
        layer.dead = _never_on(torch.stack(peaks).amax(0), values)
    return layer


def describe(name: str, module: nn.Module, output: Tensor, after_convolution: bool) -> View:
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    mean = output.mean()
    std = norms([output - mean]).item() / sqrt(output.numel())
    layer, peaks = Layer(name, type(module).__name__, mean.item(), std), None
    if isinstance(module, WEIGHTED):
        layer.gain = 0.0
        if not is_parametrized(module):  # reading such a weight runs code, which may keep state
            W = module.weight.detach().flatten(1)
            layer.gain, layer.identical = norms([W]).item() / sqrt(len(W)), identical_share(W)
    elif isinstance(module, RELUS) and output.dim() > 1:
        channels_first = output.dim() > 3 or after_convolution
        peaks = _peaks(output.movedim(1, -1) if channels_first else output).cpu()
    elif isinstance(module, SIGMOIDS + TANHS):
        layer.saturated = saturated_share(output, is_sigmoid=isinstance(module, SIGMOIDS))
    return View(layer, output.numel(), peaks)


def saturated_share(a: Tensor, is_sigmoid: bool) -> float:
    centred = 2 * a - 1 if is_sigmoid else a  # for both, f′ is then proportional to 1 − centred²
    return (1 - centred**2 < FLAT).float().mean().item()


def dead_share(a: Tensor) -> float | None:
    """`a` has its units last."""
    return _never_on(_peaks(a), a.numel())


def _peaks(a: Tensor) -> Tensor:
    return a.amax(tuple(range(a.dim() - 1)))


def _never_on(peaks: Tensor, values: int) -> float | None:
    """The share of units whose peak, over so many values of them all, is zero."""
    return None if values < LEAST_EXAMPLES * len(peaks) else (peaks == 0).float().mean().item()


def identical_share(W: Tensor) -> float | None:
    """The share of units whose weights are within 1% of an earlier unit's."""
    W = W[:: -(-len(W) // MOST_COMPARED)].to("cpu", torch.float64)
    if len(W) < 2 or W.shape[1] < 4:  # so few numbers come close by chance
        return None
    products = W @ W.T
    squares = products.diagonal()
    distances = squares[:, None] + squares - 2 * products
    return (distances <= 1e-4 * squares).tril(-1).any(1).double().mean().item()
