"""A sweep's results side by side: a panel for each metric, and the learning curves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from handgrad.storage.sweeps import Row

MOST_CURVES = 10


def draw(rows: Sequence[Row], metrics: Sequence[str], title: str) -> Figure:
    """A line for each of the other settings if one swept key is a number, and otherwise dots."""
    rows = [row for row in rows if row.runs]
    keys = list(rows[0].settings)
    across = next(
        (key for key in keys[::-1] if _is_scale([row.settings[key] for row in rows])), None
    )
    panels = len(metrics) + (len(rows) <= MOST_CURVES)
    figure = Figure(
        (4.4 * panels, max(3.8, 0.25 * len(rows) * (not across))), dpi=100, layout="constrained"
    )
    figure.suptitle(f"{title}: a dot for each seed", parse_math=False)
    every = figure.subplots(1, panels, squeeze=False)[0]
    for axes, metric in zip(every, metrics, strict=False):
        values = [np.array([run.get(metric) for run in row.runs], float) for row in rows]
        means = np.array([seeds.mean() for seeds in values])  # as in the table
        wide = _spans_decades(np.concatenate(values))
        if wide:  # by hand, since matplotlib's log axis fails on extreme ranges
            values = [np.log10(seeds.clip(1e-45)) for seeds in values]
            means = np.log10(means.clip(1e-45))
        axes.set_title(f"log₁₀ of {metric}" if wide else metric, parse_math=False)
        if across:
            _lines(axes, rows, values, means, across)
        else:
            _dots(axes, rows, values, means)
        axes.grid(alpha=0.3)
    if panels > len(metrics):
        _curves(every[-1], rows)
    return figure


def _label(row: Row, without: str | None = None) -> str:
    settings = {key: value for key, value in row.settings.items() if key != without}
    named = (
        v if k in ("model", "variant") else f"{k.rpartition('.')[2]}={v}"
        for k, v in settings.items()
    )
    return ", ".join(named)[:50]


def _is_scale(values: Sequence[str]) -> bool:
    try:
        return len({float(value) for value in values}) > 2
    except ValueError:
        return False


def _spans_decades(values: np.ndarray) -> bool:
    positive = values[values > 0]
    return bool(positive.size and not (values < 0).any() and positive.max() > 100 * positive.min())


def _dots(axes: Axes, rows: Sequence[Row], values: Sequence[np.ndarray], means: np.ndarray) -> None:
    for place, seeds in enumerate(values):
        axes.plot(seeds, [place] * len(seeds), "o", color=f"C{place}", alpha=0.6)
        axes.plot(means[place], place, "|", color="black", markersize=16)
    axes.set_yticks(range(len(rows)), list(map(_label, rows)), parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)


def _lines(
    axes: Axes, rows: Sequence[Row], values: Sequence[np.ndarray], means: np.ndarray, across: str
) -> None:
    scale = np.array([float(row.settings[across]) for row in rows])
    groups: dict[str, list[int]] = {}  # the rows of each line
    for number, row in enumerate(rows):
        groups.setdefault(_label(row, across), []).append(number)
    for place, (label, members) in enumerate(groups.items()):
        members.sort(key=lambda number: scale[number])
        axes.plot(scale[members], means[members], color=f"C{place}", label=label)
        for number in members:
            x, seeds = scale[number], values[number]
            axes.plot([x] * len(seeds), seeds, "o", color=f"C{place}", alpha=0.4, markersize=4)
    if scale.min() > 0 and scale.max() >= 50 * scale.min():
        axes.set_xscale("log")
    axes.set_xlabel(across, parse_math=False)
    if 1 < len(groups) <= MOST_CURVES:
        _legend(axes)


def _curves(axes: Axes, rows: Sequence[Row]) -> None:
    for place, row in enumerate(rows):
        steps, losses = _validation_losses(row.folders[0])
        axes.plot(
            steps, losses, color=f"C{place}", label=_label(row), marker="." * (len(steps) < 9)
        )
    axes.set(title="val/loss, first seed", xlabel="training step", yscale="log")
    axes.grid(alpha=0.3)
    if rows[0].settings:
        _legend(axes)


def _validation_losses(run: Path) -> tuple[list[int], np.ndarray]:
    events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    found = events.Scalars("val/loss") if "val/loss" in events.Tags()["scalars"] else []
    return [event.step for event in found], np.clip([event.value for event in found], 1e-12, 1e12)


def _legend(axes: Axes) -> None:
    for text in axes.legend(fontsize=8).get_texts():
        text.set_parse_math(False)
