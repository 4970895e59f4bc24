"""A sweep's results side by side: a panel for each metric, and the learning curves."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from handgrad.pages.sweep_table import Row
from handgrad.private_apis.tensorboard import read_scalars

MOST_CURVES = 10  # more lines than this cannot be told apart
FEW_POINTS = 9  # a learning curve with fewer than this gets a dot at each


def draw(rows: Sequence[Row], metrics: Sequence[str], title: str) -> Figure:
    """Draw each metric against a swept number if there is one, and otherwise as dots."""
    rows = [row for row in rows if row.runs]
    across = _swept_number(rows)
    with_curves = len(rows) <= MOST_CURVES
    count = len(metrics) + 1 if with_curves else len(metrics)
    height = 3.8
    if across is None:
        # Each row of dots needs room for its label.
        height = max(height, 0.25 * len(rows))
    figure = Figure((4.4 * count, height), dpi=100, layout="constrained")
    figure.suptitle(f"{title}: a dot for each seed", parse_math=False)
    panels = figure.subplots(1, count, squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=False):
        _metric(axes, rows, metric, across)
    if with_curves:
        _curves(panels[-1], rows)
    return figure


def _swept_number(rows: Sequence[Row]) -> str | None:
    """The last swept key whose values are numbers, with at least three different ones."""
    for key in reversed(list(rows[0].settings)):
        try:
            values = {float(row.settings[key]) for row in rows}
        except ValueError:
            continue
        if len(values) >= 3:
            return key
    return None


def _metric(axes: Axes, rows: Sequence[Row], metric: str, across: str | None) -> None:
    values = [np.array([run.get(metric) for run in row.runs], float) for row in rows]
    # The means are taken before any logarithm, so that they are the ones in the table.
    means = np.array([seeds.mean() for seeds in values])
    title = metric
    if _spans_decades(np.concatenate(values)):
        # The logarithms are taken here, since matplotlib's log axis fails on extreme ranges.
        values = [np.log10(seeds.clip(1e-45)) for seeds in values]
        means = np.log10(means.clip(1e-45))
        title = f"log₁₀ of {metric}"
    axes.set_title(title, parse_math=False)
    if across is None:
        _dots(axes, rows, values, means)
    else:
        _lines(axes, rows, values, means, across)
    axes.grid(alpha=0.3)


def _label(row: Row, without: str | None = None) -> str:
    """The row's settings in a few words, such as "lstm, lr=0.01"."""
    words = []
    for key, value in row.settings.items():
        if key == without:
            continue
        if key in ("model", "variant"):
            words.append(value)
        else:
            words.append(f"{key.split('.')[-1]}={value}")
    return ", ".join(words)[:50]


def _spans_decades(values: np.ndarray) -> bool:
    """Whether the values can go on a logarithmic scale, and differ enough to need one."""
    positive = values[values > 0]
    if positive.size == 0 or (values < 0).any():
        return False
    return bool(positive.max() > 100 * positive.min())


def _dots(axes: Axes, rows: Sequence[Row], values: Sequence[np.ndarray], means: np.ndarray) -> None:
    """For each row, a dot for each seed and a bar at their mean."""
    for place, seeds in enumerate(values):
        axes.plot(seeds, [place] * len(seeds), "o", color=f"C{place}", alpha=0.6)
        axes.plot(means[place], place, "|", color="black", markersize=16)
    axes.set_yticks(range(len(rows)), list(map(_label, rows)), parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)


def _lines(
    axes: Axes, rows: Sequence[Row], values: Sequence[np.ndarray], means: np.ndarray, across: str
) -> None:
    """The metric against the key `across`, with a line for each choice of the other settings."""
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
        steps, losses = read_scalars(row.folders[0]).get("val/loss", ([], []))
        # The limits keep a diverged run within what matplotlib's log axis can draw.
        shown = np.clip(losses, 1e-12, 1e12)
        marker = "." if len(steps) < FEW_POINTS else ""
        axes.plot(steps, shown, color=f"C{place}", label=_label(row), marker=marker)
    axes.set(title="val/loss, first seed", xlabel="training step", yscale="log")
    axes.grid(alpha=0.3)
    if rows[0].settings:
        _legend(axes)


def _legend(axes: Axes) -> None:
    """Add a legend in which a $ from a user's setting does not start a formula."""
    for text in axes.legend(fontsize=8).get_texts():
        text.set_parse_math(False)
