"""A sweep's results: one row for each combination of settings, over its seeds."""

from dataclasses import dataclass, field
from math import isfinite, nan
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import yaml

from handgrad.storage.files import CONFIG, METRICS, read_json, write_text
from handgrad.storage.tables import as_csv

SWEEP = "multirun.yaml"  # Hydra's record of the sweep
JOB = "job.json"  # in each job's folder: its number, and the swept settings
RESULTS, PLOT = "results.csv", "results.png"


@dataclass
class Row:
    settings: dict[str, str]
    runs: list[dict[str, float | None]] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # of those runs
    failed: int = 0

    def summary(self, metric: str) -> tuple[float, float | None]:
        """The mean over the seeds, and their sample standard deviation if there are several."""
        values = [nan if (value := run.get(metric)) is None else value for run in self.runs]
        if not values or not all(map(isfinite, values)):
            return nan, None
        return fmean(values), stdev(values) if len(values) > 1 else None


def collect(folder: Path) -> list[Row]:
    jobs = sorted(
        ((read_json(file), file.parent) for file in folder.glob(f"*/{JOB}")),
        key=lambda job: job[0]["number"],
    )
    rows: dict[tuple[tuple[str, str], ...], Row] = {}
    for job, run in jobs:
        settings = {key: value for key, value in job["settings"].items() if key != "seed"}
        row = rows.setdefault(tuple(settings.items()), Row(settings))
        if (run / METRICS).exists():
            row.runs.append(read_json(run / METRICS))
            row.folders.append(run)
        else:
            row.failed += 1
    return list(rows.values())


def metric_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for run in row.runs for name in run))


def first_config(rows: list[Row]) -> dict[str, Any]:
    """The settings of the first job that finished, if any did."""
    folders = [folder for row in rows for folder in row.folders]
    return yaml.safe_load((folders[0] / CONFIG).read_bytes()) if folders else {}


def write_results(folder: Path, rows: list[Row]) -> None:
    metrics = metric_names(rows)
    statistics = [f"{metric} {kind}" for metric in metrics for kind in ("mean", "std")]
    lines: list[list[object]] = [[*rows[0].settings, "runs", "failed", *statistics]]
    for row in rows:
        numbers = [number for metric in metrics for number in row.summary(metric)]
        lines.append([*row.settings.values(), len(row.runs), row.failed, *numbers])
    write_text(folder / RESULTS, as_csv(lines))
