"""One HTML page for one or more runs. It holds its own pictures, and needs no network."""

import io
import warnings
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment
from matplotlib.figure import Figure
from PIL import Image

from handgrad.gradients import plots
from handgrad.gradients.charts import CHARTS, Section
from handgrad.gradients.history import ThroughTime
from handgrad.pages.runs import StoredRun

# report.html has this line. It shows that an existing file is a report, and may be replaced.
MARK = '<meta name="generator" content="handgrad report">'


def render(runs: Sequence[StoredRun]) -> str:
    sections = {}
    with warnings.catch_warnings():
        # A picture may lack a letter of a run's name, but the page's text has the full name.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for section in Section:
            figures = _figures(runs, section)
            if figures:
                sections[section.value] = [_image(figure) for figure in figures]
    template = (files(__package__) / "report.html").read_text(encoding="utf-8")
    page = Environment(autoescape=True, trim_blocks=True).from_string(template)
    return page.render(runs=runs, rows=_results(runs) | _settings(runs), sections=sections)


def _results(runs: Sequence[StoredRun]) -> dict[str, list[str]]:
    """A row of the table for each metric, with a cell for each run."""
    rows = {}
    for name in dict.fromkeys(name for run in runs for name in run.metrics):
        values = [run.metrics.get(name) for run in runs]
        rows[name] = ["" if value is None else f"{value:.4g}" for value in values]
    return rows


def _settings(runs: Sequence[StoredRun]) -> dict[str, list[str]]:
    """A row for each setting that differs among the runs. A single run shows all its settings."""
    rows = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        if key in ("name", "run_dir"):
            continue
        values = [str(run.settings.get(key, "")) for run in runs]
        if len(runs) == 1 or len(set(values)) > 1:
            rows[key] = values
    return rows


def _figures(runs: Sequence[StoredRun], section: Section) -> list[Figure]:
    charts = _charts(runs, section)
    if section is Section.THROUGH_TIME:
        return [*_compared_through_time(runs), *charts, *_pictures(runs, "through_time")]
    if section is Section.THROUGH_DEPTH:
        return [*charts, *_pictures(runs, "through_depth")]
    return charts


def _charts(runs: Sequence[StoredRun], section: Section) -> list[Figure]:
    """The section's charts for which any run has a curve."""
    figures = []
    for chart in CHARTS:
        if chart.section is not section:
            continue
        curves_by_run = {}
        for run in runs:
            tags = [tag for tag in run.curves if chart.draws(tag)]
            curves_by_run[run.label] = {_curve_name(tag): run.curves[tag] for tag in tags}
        if any(curves_by_run.values()):
            figures.append(plots.curves(chart.title, curves_by_run, chart.log))
    return figures


def _curve_name(tag: str) -> str:
    """The tag without its first word, which the chart's title already says."""
    _, _, rest = tag.partition("/")
    return rest or tag


def _compared_through_time(runs: Sequence[StoredRun]) -> list[Figure]:
    """One figure with each run's latest curve through time, if there is something to compare."""
    latest = {run.label: _latest_record(run) for run in runs}
    if len(runs) == 1 or not any(latest.values()):
        return []
    return [plots.through_time(latest, "first recurrent layer, latest step")]


def _latest_record(run: StoredRun) -> ThroughTime | None:
    """The first recurrent layer's record, at the latest probe that has one."""
    for history in reversed(run.histories):
        for probe in reversed(history.probes):
            if probe.through_time:
                return probe.through_time[0]
    return None


def _pictures(runs: Sequence[StoredRun], prefix: str) -> list[Figure]:
    """Each run's own pictures whose tags have that prefix, with the same kind side by side."""
    several = len(runs) > 1
    by_tag: dict[str, list[Figure]] = {}
    for run in runs:
        pictures = [picture for history in run.histories for picture in plots.pictures(history)]
        for tag, draw in pictures:
            # For several runs, `_compared_through_time` draws the curves in one figure.
            if not tag.startswith(prefix) or (several and tag.endswith("/curve")):
                continue
            figure = draw()
            if several:
                title = f"{run.label}\n{figure.get_suptitle()}"
                figure.suptitle(title, fontsize=11, parse_math=False)
            by_tag.setdefault(tag, []).append(figure)
    return [figure for tag in sorted(by_tag) for figure in by_tag[tag]]


def _image(figure: Figure) -> dict[str, Any]:
    content = io.BytesIO()
    Image.fromarray(plots.pixels(figure)).save(content, "png")
    return {"title": figure.get_suptitle(), "data": b64encode(content.getvalue()).decode()}
