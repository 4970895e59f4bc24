"""Writes a step's gradients and weights to TensorBoard as histograms."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from handgrad.gradients.statistics import as_array, histogram

Snapshot = Mapping[str, tuple[Tensor, Tensor]]
"""Each parameter's weights and gradient, by name."""


def write_snapshot(writer: SummaryWriter, snapshot: Snapshot, step: int) -> None:
    for name, (weight, gradient) in snapshot.items():
        values = as_array(gradient)
        nonzero = values[values != 0]
        _write_histogram(writer, f"weight/{name}", as_array(weight), step)
        _write_histogram(writer, f"grad/{name}", values, step)
        _write_histogram(writer, f"grad_log10/{name}", np.log10(np.abs(nonzero)), step)
        # What those histograms cannot show is counted instead.
        zero_share = 1 - nonzero.size / max(gradient.numel(), 1)
        writer.add_scalar(f"grad_zero_share/{name}", zero_share, step)
        if non_finite := np.count_nonzero(~np.isfinite(values)):
            writer.add_scalar(f"grad_non_finite/{name}", non_finite, step)


def _write_histogram(writer: SummaryWriter, tag: str, values: np.ndarray, step: int) -> None:
    """`add_histogram` has fixed buckets that end at 1e-12 and 1e20, and raises on NaN."""
    if found := histogram(values):
        edges, counts = found.edges.tolist(), found.counts.tolist()
        sums = found.total, found.total_of_squares
        writer.add_histogram_raw(
            tag, edges[0], edges[-1], sum(counts), *sums, edges[1:], counts, step
        )
