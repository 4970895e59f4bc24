"""A sweep's results: one row for each combination of settings, over its seeds."""

from dataclasses import dataclass, field, replace
from math import isfinite, nan
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from handgrad.pages.csv_table import as_csv
from handgrad.storage.files import METRICS, RECORD, dotted, read_json, read_settings, write_text
from handgrad.storage.sweeps import NO_EFFECT, Entry, read_jobs

RESULTS = "results.csv"
PLOT = "results.png"


@dataclass
class Row:
    """The jobs that differ only in their seed."""

    settings: dict[str, str]
    runs: list[dict[str, float | None]] = field(default_factory=list)  # each finished job's metrics
    folders: list[Path] = field(default_factory=list)  # of those jobs
    errors: list[str] = field(default_factory=list)  # of the jobs that failed

    def summary(self, metric: str) -> tuple[float, float | None]:
        """The mean over the seeds, and their sample standard deviation if there are several."""
        values = []
        for run in self.runs:
            value = run.get(metric)
            if value is None or not isfinite(value):
                return nan, None
            values.append(value)
        if not values:
            return nan, None
        spread = stdev(values) if len(values) > 1 else None
        return fmean(values), spread


def collect(sweep: Path, token: str) -> list[Row]:
    """The rows of the jobs that the command with this `token` ran."""
    jobs = [(entry, run) for entry, run in read_jobs(sweep) if entry.token == token]
    if _code_changed_between_seeds(jobs):
        for entry, run in jobs:
            entry.settings["code hash"] = _facts(run).get("code hash", "")
    return _rows(jobs)


def _code_changed_between_seeds(jobs: list[tuple[Entry, Path]]) -> bool:
    """A file may be edited while a sweep runs. Runs of different code must not be averaged."""
    hashes_by_row: dict[str, set[str]] = {}
    for entry, run in jobs:
        if code_hash := _facts(run).get("code hash"):
            hashes_by_row.setdefault(repr(_without_seed(entry)), set()).add(code_hash)
    return any(len(hashes) > 1 for hashes in hashes_by_row.values())


def collect_all(sweep: Path, token: str) -> list[Row]:
    """The rows of earlier commands and then this one's, with a column for each difference."""
    earlier, current = [], []
    for entry, run in read_jobs(sweep):
        finished = (run / METRICS).exists()
        # A job that failed in this command may still hold the results of an earlier one.
        if finished and (entry.token != token or entry.error):
            earlier.append((replace(entry, error=None), run))
        if entry.token == token:
            current.append((entry, run))
    if not earlier:
        return collect(sweep, token)
    jobs = earlier + current
    facts_by_job = [_facts(run) for _, run in jobs]
    swept_keys = [key for entry, _ in jobs for key in entry.settings]
    columns = list(dict.fromkeys([*swept_keys, *_keys_that_differ(facts_by_job)]))
    for (entry, _), facts in zip(jobs, facts_by_job, strict=True):
        # A swept group, such as `model`, is stored as `model.name`.
        group_names = {key: facts.get(f"{key}.name", "") for key in columns}
        values = group_names | entry.settings | facts
        entry.settings = {key: values[key] for key in columns}
    return _rows(jobs)


def _keys_that_differ(facts_by_job: list[dict[str, str]]) -> list[str]:
    begun = [facts for facts in facts_by_job if facts]
    keys = dict.fromkeys(key for facts in begun for key in facts)
    return [key for key in keys if len({facts.get(key) for facts in begun}) > 1]


def _without_seed(entry: Entry) -> dict[str, str]:
    return {key: value for key, value in entry.settings.items() if key != "seed"}


def _facts(run: Path) -> dict[str, str]:
    """All that decides a run's results. It is empty for a job that never began."""
    if not (run / RECORD).exists():
        return {}
    record, settings = read_json(run / RECORD), dotted(read_settings(run))
    facts = {key: str(value) for key, value in settings.items() if key not in (*NO_EFFECT, "name")}
    return facts | {"data hash": record["fingerprint"][:8], "code hash": record.get("code", "")}


def _rows(jobs: list[tuple[Entry, Path]]) -> list[Row]:
    rows: dict[tuple[tuple[str, str], ...], Row] = {}
    for entry, run in jobs:
        settings = _without_seed(entry)
        row = rows.setdefault(tuple(settings.items()), Row(settings))
        if (run / METRICS).exists() and not entry.error:
            row.runs.append(read_json(run / METRICS))
            row.folders.append(run)
        else:
            row.errors.append(entry.error or f"{run} did not finish")
    return list(rows.values())


def metric_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for run in row.runs for name in run))


def first_config(rows: list[Row]) -> dict[str, Any]:
    """The settings of the first job that finished, if any did."""
    folders = [folder for row in rows for folder in row.folders]
    return read_settings(folders[0]) if folders else {}


def write_results(folder: Path, rows: list[Row]) -> None:
    metrics = metric_names(rows)
    statistics = [f"{metric} {kind}" for metric in metrics for kind in ("mean", "std")]
    lines: list[list[object]] = [[*rows[0].settings, "runs", "failed", *statistics]]
    for row in rows:
        numbers = [number for metric in metrics for number in row.summary(metric)]
        lines.append([*row.settings.values(), len(row.runs), len(row.errors), *numbers])
    write_text(folder / RESULTS, as_csv(lines))
