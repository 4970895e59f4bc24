"""Writes to TensorBoard."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, from_numpy

from handgrad.gradients.charts import CHARTS
from handgrad.gradients.history import History
from handgrad.gradients.statistics import flat, histogram
from handgrad.private_apis.tensorboard import write_scalars

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

Snapshot = Mapping[str, tuple[Tensor, Tensor]]
"""Each parameter's weights and gradient, by name."""


def as_code(text: str) -> str:
    """Indent the text. TensorBoard reads text as Markdown, but shows indented lines as they are."""
    return "\n".join(f"    {line}" for line in text.splitlines())


class Board:
    """Each method writes one kind of thing to the event file."""

    def __init__(self, writer: "SummaryWriter") -> None:
        self.writer = writer
        # The tags written so far, and two that every run is expected to write.
        self._tags = {"train/loss", "grad_norm/total"}
        self._layout: dict[str, dict[str, list[Any]]] = {}

    def layout(self) -> None:
        """Fill the Custom Scalars tab with the charts for which this model has a tag."""
        layout: dict[str, dict[str, list[Any]]] = {}
        for chart in CHARTS:
            if chart.question is not None and any(chart.draws(tag) for tag in self._tags):
                charts = layout.setdefault(chart.question.value, {})
                charts[chart.title] = ["Multiline", [chart.tags]]
        if layout != self._layout:
            self.writer.add_custom_scalars(layout)
            self._layout = layout

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self._tags.update(values)
        write_scalars(self.writer, values, step)

    def snapshot(self, snapshot: Snapshot, step: int) -> None:
        """Write the histograms of each parameter and its gradient."""
        counts = {}
        for name, (weight, gradient) in snapshot.items():
            values = flat(gradient)
            # NumPy selects by a mask several times faster than torch.
            magnitudes = values.abs().numpy()
            logarithms = from_numpy(magnitudes[magnitudes > 0]).log10()
            self.histogram(f"weight/{name}", weight, step)
            self.histogram(f"grad/{name}", values, step)
            self.histogram(f"grad_log10/{name}", logarithms, step)

            # Those histograms cannot show zeros, NaN or infinity, so these are counted instead.
            # A sparse gradient stores fewer values than it has elements, and a complex one more.
            size = max(gradient.numel(), len(values), 1)
            counts[f"grad_zero_share/{name}"] = 1 - values.count_nonzero().item() / size
            non_finite = np.count_nonzero(~np.isfinite(magnitudes))
            if non_finite:
                counts[f"grad_non_finite/{name}"] = float(non_finite)
        self.scalars(counts, step)

    def histogram(self, tag: str, values: Tensor, step: int) -> None:
        """Write a histogram whose buckets fit the values.

        The writer's `add_histogram` has fixed buckets from 1e-12 to 1e20, and raises on NaN.
        """
        found = histogram(values)
        if found is None:
            return
        self.writer.add_histogram_raw(
            tag,
            min=found.edges[0],
            max=found.edges[-1],
            num=sum(found.counts),
            sum=found.total,
            sum_squares=found.total_of_squares,
            bucket_limits=found.edges[1:],
            bucket_counts=found.counts,
            global_step=step,
        )

    def pictures(self, history: History, step: int) -> None:
        from handgrad.gradients import plots  # matplotlib is slow to import

        for tag, draw in plots.pictures(history):
            self.writer.add_image(tag, plots.pixels(draw()), step, dataformats="HWC")

    def findings(self, lines: Iterable[str], step: int) -> None:
        self.writer.add_text("diagnosis", as_code("\n".join(lines)) or "No findings.", step)
