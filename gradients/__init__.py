"""Measuring and explaining gradients while any model trains."""

from typing import TYPE_CHECKING, Any

from handgrad.gradients.clipping import clip_by_norm_
from handgrad.gradients.diagnosis import Finding
from handgrad.gradients.statistics import histogram, norms
from handgrad.gradients.watcher import GradientWatcher

if TYPE_CHECKING:
    from handgrad.gradients.monitor import GradientMonitor

__all__ = ["Finding", "GradientMonitor", "GradientWatcher", "clip_by_norm_", "histogram", "norms"]


def __getattr__(name: str) -> Any:
    """Only the callback needs Lightning, which takes seconds to import."""
    if name != "GradientMonitor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from handgrad.gradients.monitor import GradientMonitor

    return GradientMonitor
