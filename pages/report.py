"""One HTML page for one or more runs. It holds its own pictures, and needs no network."""

import io
import re
import warnings
from base64 import b64encode
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment
from matplotlib.figure import Figure
from PIL import Image

from handgrad.gradients import plots
from handgrad.pages.runs import StoredRun

MARK = '<meta name="generator" content="handgrad report">'

# Each chart's title, the tags that it draws, and whether its scale is logarithmic.
LEARNING = (
    ("Training loss", "^train[/_]loss", True),
    ("Validation loss", "^val[/_]loss", True),
    ("Validation score", "^val[/_](?!loss)", False),
    ("Gradient norm: the peak between points", "^grad_norm/total", True),
)
MEMORY = (("Memory horizon in steps", "^through_time/.*/horizon", False),)
HEALTH = (
    ("log₁₀ of δ at the first layer over δ at the last", "^through_depth/log10_ratio", False),
    ("Share of dead ReLUs", "^dead_share/", False),
    ("Share of saturated values", "^saturated_share/|^gates/.*/saturated/", False),
    ("Update over weight", "^update_ratio/.*weight", True),
    ("Share of steps clipped", "^clipping/share", False),
    ("Spectral radius of the recurrent weights", "^gates/.*/spectral_radius/", False),
)


def render(runs: Sequence[StoredRun]) -> str:
    template = (files(__package__) / "report.html").read_text(encoding="utf-8")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the page's text has the full names
        sections = {
            "Learning": list(_charts(runs, LEARNING)),
            "Through time": [
                *_latest(runs),
                *_charts(runs, MEMORY),
                *_pictures(runs, "through_time"),
            ],
            "Through depth": _pictures(runs, "through_depth"),
            "Health": list(_charts(runs, HEALTH)),
        }
        images = {
            title: list(map(_image, figures)) for title, figures in sections.items() if figures
        }
    page = Environment(autoescape=True, trim_blocks=True).from_string(template)
    return page.render(runs=runs, rows=_table(runs), sections=images)


def _table(runs: Sequence[StoredRun]) -> dict[str, list[str]]:
    """The results, and the settings that differ, or all of a single run's."""
    rows = {}
    for name in dict.fromkeys(name for run in runs for name in run.metrics):
        rows[name] = ["" if (v := run.metrics.get(name)) is None else f"{v:.4g}" for run in runs]
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        values = [str(run.settings.get(key, "")) for run in runs]
        if key not in ("name", "run_dir") and (len(runs) == 1 or len(set(values)) > 1):
            rows[key] = values
    return rows


def _charts(runs: Sequence[StoredRun], charts: Sequence[tuple[str, str, bool]]) -> Iterator[Figure]:
    for title, pattern, log in charts:
        groups = {}
        for run in runs:
            tags = [tag for tag in run.curves if re.search(pattern, tag)]
            groups[run.label] = {tag.partition("/")[2] or tag: run.curves[tag] for tag in tags}
        if any(groups.values()):
            yield plots.curves(title, groups, log)


def _latest(runs: Sequence[StoredRun]) -> Iterator[Figure]:
    """Several runs' curves through time in one chart."""
    latest = {}
    for run in runs:
        probes = [probe for history in run.histories for probe in history.probes]
        latest[run.label] = next((p.through_time[0] for p in probes[::-1] if p.through_time), None)
    if len(runs) > 1 and any(latest.values()):
        yield plots.through_time(latest, "first recurrent layer, latest step")


def _pictures(runs: Sequence[StoredRun], group: str) -> list[Figure]:
    """Each run's own pictures, with the same kind side by side."""
    tagged = []
    for run in runs:
        for tag, draw in (pair for history in run.histories for pair in plots.pictures(history)):
            if tag.startswith(group) and (len(runs) == 1 or not tag.endswith("/curve")):
                tagged.append((tag, figure := draw()))
                label = f"{run.label}\n" if len(runs) > 1 else ""
                figure.suptitle(label + figure.get_suptitle(), fontsize=11, parse_math=False)
    return [figure for _, figure in sorted(tagged, key=lambda pair: pair[0])]


def _image(figure: Figure) -> dict[str, Any]:
    content = io.BytesIO()
    Image.fromarray(plots.pixels(figure)).save(content, "png")
    return {"title": figure.get_suptitle(), "data": b64encode(content.getvalue()).decode()}
