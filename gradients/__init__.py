"""Measuring gradients while any model trains."""

from handgrad.gradients.clipping import clip_by_norm_
from handgrad.gradients.monitor import GradientMonitor
from handgrad.gradients.statistics import histogram, norms

__all__ = ["GradientMonitor", "clip_by_norm_", "histogram", "norms"]
