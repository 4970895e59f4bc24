"""A run's gradients in a few numbers, to set beside its other metrics."""

from handgrad.gradients.diagnosis import depth_ratio
from handgrad.gradients.history import History


def summary(history: History) -> dict[str, float]:
    """The run's largest gradient norm, how much gradient reaches back, and its final horizon.

    How much reaches the first layer, and the first time step, is taken from the start of the run,
    because learning soon hides how the starting weights behaved.
    """
    metrics: dict[str, float] = {}
    if history.points:
        metrics["gradient/peak"] = max(point.peak for point in history.points)
    if not history.probes:
        return metrics
    first, last = history.probes[0], history.probes[-1]
    ratio = depth_ratio(first)
    if ratio is not None:
        metrics["gradient/first_layer"] = ratio
    if first.through_time and last.through_time:
        norms = next(iter(first.through_time[0].norms.values()))  # the first state, usually h
        if norms[0] != 0:
            metrics["gradient/first_step"] = norms[-1] / norms[0]
        metrics["gradient/horizon"] = last.through_time[0].horizon
    return metrics
