"""A run's gradients in a few numbers, to set beside its other metrics."""

from handgrad.gradients.diagnosis import depth_ratio
from handgrad.gradients.history import History


def summary(history: History) -> dict[str, float]:
    """The peak is the whole run's. The ratios are its first step's, before learning hides them."""
    found = {"gradient/peak": max((point.peak for point in history.points), default=None)}
    if history.probes:
        first, last = history.probes[0], history.probes[-1]
        found["gradient/first_layer"] = depth_ratio(first)
        for start, end in zip(first.through_time[:1], last.through_time, strict=False):
            norms = start.norms["h"]
            found["gradient/first_step"] = norms[-1] / norms[0] if norms[0] else None
            found["gradient/horizon"] = end.horizon
    return {name: value for name, value in found.items() if value is not None}
