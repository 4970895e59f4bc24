"""The end of a sweep: its table and its plot."""

import warnings
from collections.abc import Iterable
from math import isnan
from pathlib import Path

from handgrad.errors import unknown
from handgrad.pages import sweep_table
from handgrad.pages.terminal import format_number, print_table
from handgrad.storage import files

MOST_PANELS = 3  # metrics in the plot


def report(sweep: Path, rows: list[sweep_table.Row]) -> None:
    """Print the table and draw the plot, of the metrics in the `show` setting or the usual ones."""
    available = sweep_table.metric_names(rows)
    config = sweep_table.first_config(rows)
    asked = config.get("show", [])
    metrics = [name for name in asked if name in available]
    if not metrics:
        metrics = _usual_metrics(available)

    print("\nMean ± standard deviation over seeds\n")
    header = [*rows[0].settings, "runs", *metrics, "seconds"]
    print_table(header, [_cells(row, metrics) for row in rows], text_columns=len(rows[0].settings))
    # If every run failed, no metric is available, and that is not the fault of `show`.
    if available:
        for name in asked:
            if name not in available:
                print(unknown("metric in show:", name, available))
    print(f"\nTable: {sweep / sweep_table.RESULTS}")

    if not metrics:
        return
    if asked:
        _save_plot(sweep / sweep_table.PLOT, rows, metrics[:MOST_PANELS], title=config["name"])
    else:
        test_metrics = [name for name in metrics if name.startswith("test/")]
        _save_plot(sweep / sweep_table.PLOT, rows, test_metrics[:1], title="Sweep")


def _usual_metrics(available: Iterable[str]) -> list[str]:
    """The validation scores and then the test scores, without baselines and minor ones."""
    metrics = []
    for name in sorted(available, reverse=True):
        minor = "baseline" in name or name in ("test/loss", "val/rmse")
        if name.startswith(("val/", "test/")) and not minor:
            metrics.append(name)
    return metrics


def _cells(row: sweep_table.Row, metrics: list[str]) -> list[str]:
    """One line of the table: the settings, the number of runs, the metrics and the seconds."""
    runs = str(len(row.runs))
    if row.errors:
        runs += f" ({len(row.errors)} failed)"
    cells = [*row.settings.values(), runs]
    if not row.runs:
        return cells + [""] * (len(metrics) + 1)
    for metric in metrics:
        mean, spread = row.summary(metric)
        cells.append(_mean_and_spread(mean, spread))
    seconds, _ = row.summary("train/seconds")
    cells.append(f"{seconds:.1f}")
    return cells


def _mean_and_spread(mean: float, spread: float | None) -> str:
    if isnan(mean):
        return ""
    # A count, such as the number of parameters, is shown without decimals.
    if mean == round(mean) and abs(mean) > 1 and not spread:
        return f"{mean:,.0f}"
    text = format_number(mean)
    if spread is None:
        return text
    is_scientific = "e" in text
    if is_scientific:
        return f"{text} ± {spread:.1e}"
    return f"{text} ± {spread:.4f}"


def _save_plot(path: Path, rows: list[sweep_table.Row], metrics: list[str], title: str) -> None:
    from handgrad.pages.sweep_plot import draw  # matplotlib is slow to import

    # matplotlib warns of each letter that its font lacks.
    with files.replacing(path) as file, warnings.catch_warnings(action="ignore"):
        draw(rows, metrics, title).savefig(file, format="png")
    print(f"Plot: {path}")
