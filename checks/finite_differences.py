"""Checks gradients against the definition of a derivative, with no other implementation."""

from math import inf
from statistics import median

import torch
from torch import Tensor

from handgrad.checks.subject import Trial, gradient_name

TOLERANCE = 1e-5  # rounding leaves about 1e-16 / ε, times the size of the loss
EPSILONS = (1e-6, 1e-7, 1e-8, 1e-9)  # a step over a kink, such as ReLU's, calls for a shorter one
DIRECTIONS = 3


def slope_errors(trial: Trial) -> dict[str, float]:
    """For each variable x, how far ∇L·v is from (L(x + εv) − L(x − εv)) / 2ε, for random v.

    One such v tests every element of the gradient at once. The trial must be in float64.
    """
    gradients, generator, found = trial.results(), torch.Generator().manual_seed(2), {}
    for variable, x in trial.variables.items():
        name, least = gradient_name(variable), inf
        for epsilon in EPSILONS:
            directions = [
                torch.randn(x.shape, generator=generator).to(x) for _ in range(DIRECTIONS)
            ]
            least = min(
                least, median(_miss(trial, x, gradients[name], v, epsilon) for v in directions)
            )
            if least <= TOLERANCE:
                break
        found[name] = least
    return found


@torch.no_grad()
def _miss(trial: Trial, x: Tensor, gradient: Tensor, v: Tensor, epsilon: float) -> float:
    original = x.clone()
    x.copy_(original + epsilon * v)
    above, _ = trial.forward()
    x.copy_(original - epsilon * v)
    below, _ = trial.forward()
    x.copy_(original)
    slope = (above - below) / (2 * epsilon)
    miss = ((gradient * v).sum() - slope).abs() / gradient.norm().clamp(min=1)
    return miss.nan_to_num(nan=inf, posinf=inf).item()
