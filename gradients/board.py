"""Writes to TensorBoard."""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor, from_numpy

from handgrad.gradients.history import History, Probe
from handgrad.gradients.statistics import flat, histogram

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

Snapshot = Mapping[str, tuple[Tensor, Tensor]]
"""Each parameter's weights and gradient, by name."""

# The Custom Scalars tab: each chart draws the tags that match.
STORY = {
    "1. Is it learning?": {
        "loss": "^(train|val)[/_]loss",
        "gradient norm, before and after clipping": "^grad_norm/total",
        "log10 of δ at the first layer over δ at the last": "^through_depth/log10_ratio",
        "memory horizon in steps": "^through_time/.*/horizon",
    },
    "2. Are the units alive?": {
        "share of dead ReLUs": "^dead_share/",
        "share of saturated values": "^saturated_share/|^gates/.*/saturated/",
    },
    "3. How large are the steps?": {
        "update over weight": "^update_ratio/.*weight",
        "share of steps clipped": "^clipping/share",
        "spectral radius": "^gates/.*/spectral_radius/",
    },
}


def as_code(text: str) -> str:
    """Indented lines are code to Markdown, so the user's text in them stays text."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def probe_scalars(probe: Probe) -> dict[str, float]:
    scalars: dict[str, float | None] = {}
    for layer in probe.layers:
        if layer.gain is None:
            scalars[f"activation_mean/{layer.name}"] = layer.mean
            scalars[f"activation_std/{layer.name}"] = layer.std
        scalars[f"delta_norm/{layer.name}"] = layer.delta
        scalars[f"dead_share/{layer.name}"] = layer.dead
        scalars[f"saturated_share/{layer.name}"] = layer.saturated
    for record in probe.through_time:
        scalars[f"through_time/{record.name}/horizon"] = record.horizon
        scalars[f"dead_share/{record.name}"] = record.dead
        for gate, share in record.saturated.items():
            scalars[f"gates/{record.name}/saturated/{gate}"] = share
    return {tag: value for tag, value in scalars.items() if value is not None}


class Board:
    def __init__(self, writer: "SummaryWriter") -> None:
        self.writer = writer
        self._tags = {"train/loss", "grad_norm/total"}
        self._layout: dict[str, dict[str, list[Any]]] = {}

    def layout(self) -> None:
        """Only the charts that this model has something for."""
        charts: dict[str, dict[str, list[Any]]] = {}
        for group, titles in STORY.items():
            for title, pattern in titles.items():
                if any(map(re.compile(pattern).match, self._tags)):
                    charts.setdefault(group, {})[title] = ["Multiline", [pattern]]
        if charts != self._layout:
            self.writer.add_custom_scalars(charts)
            self._layout = charts

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        """One event for all of them costs a fraction of one for each."""
        from tensorboard.compat.proto.summary_pb2 import Summary

        self._tags.update(values)
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self.writer._get_file_writer().add_summary(Summary(value=entries), step)

    def snapshot(self, snapshot: Snapshot, step: int) -> None:
        counts = {}
        for name, (weight, gradient) in snapshot.items():
            values = flat(gradient)
            self.histogram(f"weight/{name}", weight, step)
            self.histogram(f"grad/{name}", values, step)
            nonzero = values.count_nonzero().item()
            magnitudes = values.abs().numpy()  # NumPy selects several times faster
            self.histogram(
                f"grad_log10/{name}", from_numpy(magnitudes[magnitudes > 0]).log10(), step
            )
            # What those histograms cannot show is counted instead.
            counts[f"grad_zero_share/{name}"] = 1 - nonzero / max(gradient.numel(), len(values), 1)
            if non_finite := np.count_nonzero(~np.isfinite(magnitudes)):
                counts[f"grad_non_finite/{name}"] = float(non_finite)
        self.scalars(counts, step)

    def histogram(self, tag: str, values: Tensor, step: int) -> None:
        """`add_histogram` has fixed buckets that end at 1e-12 and 1e20, and raises on NaN."""
        if found := histogram(values):
            edges, counts = found.edges, found.counts
            sums = found.total, found.total_of_squares
            self.writer.add_histogram_raw(
                tag, edges[0], edges[-1], sum(counts), *sums, edges[1:], counts, step
            )

    def pictures(self, history: History, step: int) -> None:
        from handgrad.gradients import plots  # matplotlib is slow to import

        for tag, draw in plots.pictures(history):
            self.writer.add_image(tag, plots.pixels(draw()), step, dataformats="HWC")

    def findings(self, lines: Iterable[str], step: int) -> None:
        self.writer.add_text("diagnosis", as_code("\n".join(lines)) or "No findings.", step)
