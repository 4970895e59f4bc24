"""The end of a sweep: its table and its plot."""

import warnings
from pathlib import Path

from handgrad.errors import unknown
from handgrad.pages.terminal import figure, print_table
from handgrad.storage import files, sweeps


def report(sweep: Path, rows: list[sweeps.Row]) -> None:
    names = sweeps.metric_names(rows)
    config = sweeps.first_config(rows)
    asked = config.get("show", [])
    scores = [name for name in sorted(names, reverse=True) if name.startswith(("val/", "test/"))]
    scores = [s for s in scores if "baseline" not in s and s not in ("test/loss", "val/rmse")]
    metrics = [name for name in asked if name in names] or scores
    lines = []
    for row in rows:
        runs = f"{len(row.runs)}" + (f" ({len(row.errors)} failed)" if row.errors else "")
        cells = [_mean_and_spread(*row.summary(metric)) for metric in metrics]
        cells.append(f"{row.summary('train/seconds')[0]:.1f}")
        lines.append([*row.settings.values(), runs, *(cells if row.runs else [""] * len(cells))])
    print("\nMean ± standard deviation over seeds\n")
    print_table([*rows[0].settings, "runs", *metrics, "seconds"], lines, len(rows[0].settings))
    for name in asked if names else ():
        if name not in names:
            print(unknown("metric in show:", name, names))
    print(f"\nTable: {sweep / sweeps.RESULTS}")
    if metrics:
        from handgrad.pages.sweep_plot import draw

        drawn = metrics if asked else [name for name in metrics if name.startswith("test/")][:1]
        name = config["name"] if asked else "Sweep"
        with files.replacing(sweep / sweeps.PLOT) as file, warnings.catch_warnings(action="ignore"):
            draw(rows, drawn[:3], name).savefig(file, format="png")  # it warns of missing glyphs
        print(f"Plot: {sweep / sweeps.PLOT}")


def _mean_and_spread(mean: float, spread: float | None) -> str:
    if mean != mean:
        return ""
    if mean == round(mean) and abs(mean) > 1 and not spread:
        return f"{mean:,.0f}"
    if spread is None:
        return figure(mean)
    return f"{figure(mean)} ± " + (f"{spread:.1e}" if "e" in figure(mean) else f"{spread:.4f}")
