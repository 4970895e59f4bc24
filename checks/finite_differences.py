"""Checks gradients against the definition of a derivative, with no other implementation."""

from statistics import median

import torch

from handgrad.checks.subject import Trial, gradient_name

EPSILON = 1e-6
TOLERANCE = 1e-5  # rounding leaves about 1e-16 / EPSILON, times the size of the loss
DIRECTIONS = 3  # the median ignores a direction that steps over a kink, such as ReLU's


def slope_errors(trial: Trial) -> dict[str, float]:
    """For each variable x, how far ∇L·v is from (L(x + εv) − L(x − εv)) / 2ε, for random v.

    One such v tests every element of the gradient at once. The trial must be in float64.
    """
    gradients, generator, found = trial.results(), torch.Generator().manual_seed(2), {}
    with torch.no_grad():
        for name, x in trial.variables.items():
            gradient, original, misses = gradients[gradient_name(name)], x.clone(), []
            for _ in range(DIRECTIONS):
                v = torch.randn(x.shape, generator=generator).to(x)
                x.copy_(original + EPSILON * v)
                above, _ = trial.forward()
                x.copy_(original - EPSILON * v)
                below, _ = trial.forward()
                slope = (above - below) / (2 * EPSILON)
                miss = ((gradient * v).sum() - slope).abs() / gradient.norm().clamp(min=1)
                misses.append(miss.nan_to_num(nan=torch.inf, posinf=torch.inf).item())
            x.copy_(original)
            found[gradient_name(name)] = median(misses)
    return found
