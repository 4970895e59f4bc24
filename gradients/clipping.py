"""Gradient clipping that keeps the direction, however large the gradient."""

from collections.abc import Iterable

import torch
from torch import Tensor

from handgrad.gradients.statistics import total_norm


@torch.no_grad()
def clip_by_norm_(parameters: Iterable[Tensor], limit: float) -> None:
    """g ← g · min(1, limit / ‖g‖), where g is all the parameters' gradients together.

    torch's `clip_grad_norm_` sums squares in float32. Past 1e19 that overflows, and the gradient
    that most needs clipping becomes zero.
    """
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if gradients:
        factor = (limit / total_norm(gradients)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor)
