"""The pictures, for TensorBoard and for the report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from math import ceil

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from handgrad.gradients.history import History, ThroughTime
from handgrad.gradients.through_time import KEPT

MOST_LABELS = 16  # on the axis that lists the layers
MOST_IN_LEGEND = 12
MOST_RECURRENT = 8  # layers that get pictures through time
FEW_POINTS = 30  # a curve with fewer than this gets a dot at each
STYLES = ("-", "--", ":", "-.")

Curve = tuple[Sequence[float], Sequence[float]]
"""The training steps, and the value at each."""


def pictures(history: History) -> Iterator[tuple[str, Callable[[], Figure]]]:
    """One run's pictures: each one's TensorBoard tag, and a function that draws it.

    TensorBoard and the report both show these. The first word of a tag, through_depth or
    through_time, chooses the picture's section of the report.
    """
    if any(probe.gradients for probe in history.probes):
        yield "through_depth/gradient_by_layer", partial(by_layer, history)
    for name, records in list(recurrent_records(history).items())[:MOST_RECURRENT]:
        first, last = min(records), max(records)
        labelled = {f"step {first}": records[first], f"step {last}": records[last]}
        yield f"through_time/{name}/curve", partial(through_time, labelled, name)
        yield f"through_time/{name}/over_training", partial(over_training, records, name)


def recurrent_records(history: History) -> dict[str, dict[int, ThroughTime]]:
    """The records through time, by layer and then by training step."""
    found: dict[str, dict[int, ThroughTime]] = {}
    for probe in history.probes:
        for record in probe.through_time:
            found.setdefault(record.name, {})[probe.step] = record
    return found


def by_layer(history: History) -> Figure:
    """A heat map with a row for each weight matrix and a column for each probe."""
    names = list(dict.fromkeys(name for probe in history.probes for name in probe.gradients))
    sizes = [[probe.gradients.get(name, np.nan) for probe in history.probes] for name in names]
    figure, (axes,) = _figure("Gradient size by layer over training")
    steps = [probe.step for probe in history.probes]
    _heat_map(axes, steps, range(len(names)), _log10(sizes), "log₁₀ of the root mean square")
    shown = range(0, len(names), ceil(len(names) / MOST_LABELS))
    labels = [names[i].removeprefix("model.").removesuffix(".weight")[-34:] for i in shown]
    axes.set_yticks(shown, labels, fontsize=8, parse_math=False)
    axes.set_xlabel("training step")
    return figure


def through_time(records: Mapping[str, ThroughTime | None], title: str) -> Figure:
    """Each record's norms against the distance from the loss, with a colour for each label."""
    figure, (axes,) = _figure(f"Gradient through time: {title}")
    for place, (label, record) in enumerate(records.items()):
        # A label with no record still uses up a colour, so that it has the same one in each chart.
        if record is None:
            continue
        for (state, norms), style in zip(record.norms.items(), cycle(STYLES)):
            text = f"{label}: ‖dL/d{state}‖"
            if state == next(iter(record.norms)):
                text += f", horizon {record.horizon}"
            axes.plot(record.back, _log10(norms), style, color=f"C{place}", gid=text)
    axes.set_xlabel(f"steps before the loss (horizon: where {KEPT:.0%} is left)")
    _finish_curves(axes, log=True)
    return figure


def over_training(records: Mapping[int, ThroughTime], title: str) -> Figure:
    """For each state, a heat map with a row for each probe and a column for each distance."""
    longest = max(records.values(), key=lambda record: record.back[-1])
    figure, panels = _figure(f"Gradient through time over training: {title}", len(longest.norms))
    for axes, state in zip(panels, longest.norms, strict=True):
        rows = []
        for record in records.values():
            measured = record.norms.get(state, [np.nan] * len(record.back))
            norms = np.interp(longest.back, record.back, measured, right=np.nan)
            # The loss reaches some states of a plain cell only from a later step.
            first = norms[np.argmax(norms != 0)]
            with np.errstate(all="ignore"):
                rows.append(np.log10(norms / first).clip(-99))
        label = "log₁₀ of the share left" if axes is panels[-1] else None
        _heat_map(axes, longest.back, list(records), np.array(rows), label, limits=(-8, 2))
        axes.set_title(f"‖dL/d{state}‖", fontsize=10, parse_math=False)
    figure.supxlabel("steps before the loss", fontsize=10)
    panels[0].set_ylabel("training step")
    return figure


def curves(title: str, groups: Mapping[str, Mapping[str, Curve]], log: bool) -> Figure:
    """Curves over training, in groups such as one for each run.

    Each group gets a colour and an entry in the legend. If there is only one group, each of its
    curves gets them instead.
    """
    figure, (axes,) = _figure(title)
    for place, (group, lines) in enumerate(groups.items()):
        for number, (name, (steps, values)) in enumerate(lines.items()):
            if len(groups) == 1:
                colour = f"C{number}"
                style = STYLES[0]
                label = name.replace("model.", "")
            else:
                colour = f"C{place}"
                style = STYLES[number % len(STYLES)]
                label = group if number == 0 else ""
            shown = _log10(values) if log else np.ma.masked_invalid(values)
            marker = "." if len(steps) < FEW_POINTS else ""
            axes.plot(steps, shown, linestyle=style, marker=marker, color=colour, gid=label)
    axes.set_xlabel("training step")
    _finish_curves(axes, log)
    return figure


def pixels(figure: Figure) -> np.ndarray:
    """The figure as an image, shaped (height, width, 3)."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[:, :, :3]


def _figure(title: str, panels: int = 1) -> tuple[Figure, list[Axes]]:
    figure = Figure((6.4, 3.8), dpi=100, layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    return figure, list(figure.subplots(1, panels, sharey=True, squeeze=False)[0])


def _log10(values: Sequence[float] | Sequence[Sequence[float]]) -> np.ndarray:
    """The logarithms, masked so that zeros and values that are not finite become gaps."""
    with np.errstate(all="ignore"):
        return np.ma.masked_invalid(np.log10(np.array(values, float)))


def _finish_curves(axes: Axes, log: bool) -> None:
    """Add the grid and the legend. With `log`, label the vertical axis with powers of ten.

    The curves then hold logarithms already, since matplotlib's log axis fails on extreme ranges.
    A curve's text for the legend is its `gid`, since matplotlib hides a label that starts with _.
    """
    if log:
        low, high = axes.get_ylim()
        axes.set_ylim(np.floor(low), max(np.ceil(high), np.floor(low) + 1))
        axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.yaxis.set_major_formatter(lambda power, _: f"1e{power:.0f}" if power else "1")
    axes.grid(alpha=0.3)
    lines = [line for line in axes.get_lines() if line.get_gid()][:MOST_IN_LEGEND]
    legend = axes.legend(lines, [str(line.get_gid()) for line in lines], fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _heat_map(
    axes: Axes,
    x: Sequence[int],
    y: Sequence[int],
    values: np.ndarray,
    label: str | None,
    limits: tuple[float | None, float | None] = (None, None),
) -> None:
    """`values` has a row for each y. With a `label`, the map gets a colour bar."""

    def edges(centres: Sequence[int]) -> np.ndarray:
        padded = np.array([centres[0] - 1, *centres, centres[-1] + 1], float)
        return (padded[1:] + padded[:-1]) / 2

    # The grey background shows wherever there is no value, or the value is exactly zero.
    axes.set_facecolor("0.85")
    values = np.ma.masked_invalid(values)
    mesh = axes.pcolormesh(edges(x), edges(y), values, cmap="magma", vmin=limits[0], vmax=limits[1])
    if label:
        axes.figure.colorbar(mesh, label=label)
