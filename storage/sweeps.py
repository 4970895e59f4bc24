"""A sweep's results: one row for each combination of settings, over its seeds."""

import hashlib
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from math import isfinite, nan
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from handgrad.errors import UserError
from handgrad.storage.files import (
    METRICS,
    RECORD,
    dotted,
    read_json,
    read_settings,
    write_json,
    write_text,
)
from handgrad.storage.folders import safe_name
from handgrad.storage.tables import as_csv

SWEEP = "multirun.yaml"  # Hydra's record of the sweep
JOB = "job.json"  # in each job's folder: its `Entry`
RESULTS, PLOT = "results.csv", "results.png"
NO_EFFECT = ("run_dir", "show", "trainer.checkpoint_minutes", "data.num_workers")


@dataclass
class Row:
    settings: dict[str, str]
    runs: list[dict[str, float | None]] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # of those runs
    errors: list[str] = field(default_factory=list)  # of the jobs that failed

    def summary(self, metric: str) -> tuple[float, float | None]:
        """The mean over the seeds, and their sample standard deviation if there are several."""
        values = [nan if (value := run.get(metric)) is None else value for run in self.runs]
        if not values or not all(map(isfinite, values)):
            return nan, None
        return fmean(values), stdev(values) if len(values) > 1 else None


@dataclass
class Entry:
    """What a job's folder says of its place in the sweep."""

    token: str  # of the command that last ran it
    number: int
    settings: dict[str, str]  # the swept ones
    key: str | None = None  # a hash of all its settings, and of the user's own code
    error: str | None = None
    package: str | None = None  # a hash of handgrad's own code; format 1 has none

    @property
    def label(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self.settings.items())


def key_of(settings: dict[str, Any], source: dict[str, str]) -> str:
    """`source` has the hashes of the user's own files, so an edited model gets new jobs."""
    deciding = sorted(item for item in dotted(settings).items() if item[0] not in NO_EFFECT)
    deciding += source.items()
    return hashlib.sha256(repr(deciding).encode()).hexdigest()[:12]


@cache
def package_hash() -> str:
    """Of the code that builds and trains a model, without its comments, when it was imported."""
    digest = hashlib.sha256()
    for package in ("handgrad.models", "handgrad.training"):
        spec: Any = find_spec(package)
        for file in sorted(Path(spec.origin).parent.rglob("*.py")):
            lines = (line.partition(b"#")[0].rstrip() for line in file.read_bytes().splitlines())
            digest.update(b"\n".join(filter(None, lines)))
    return digest.hexdigest()[:8]


def enter(sweep: Path, entry: Entry) -> Path:
    """The folder of an earlier job with the same settings, or else a new one."""
    earlier = (
        run
        for other, run in _jobs(sweep)
        if entry.key and other.key == entry.key and other.package in (None, entry.package)
    )
    if (folder := next(earlier, None)) is None:
        folder = sweep / f"{entry.number}_{safe_name(entry.label)}"
        if folder.exists():
            folder = folder.with_name(f"{folder.name}_{entry.token[:8]}")
    write_json(folder / JOB, asdict(entry))
    return folder


def leave(run: Path, settings: dict[str, Any]) -> None:
    """A job that goes on with other settings is no longer the job that its sweep asked for."""
    entry = _entry(run / JOB)
    if entry and key_of(settings, {}) != key_of(read_settings(run), {}):
        write_json(run / JOB, asdict(replace(entry, key=None, token="resumed", error=None)))


def collect(sweep: Path, token: str) -> list[Row]:
    """The rows of one command's jobs."""
    jobs = [(entry, run) for entry, run in _jobs(sweep) if entry.token == token]
    versions: dict[str, set[str]] = {}  # a file may be edited while the sweep runs
    for entry, run in jobs:
        if code := _facts(run).get("code hash"):
            versions.setdefault(repr(entry.settings | {"seed": ""}), set()).add(code)
    if any(len(codes) > 1 for codes in versions.values()):
        for entry, run in jobs:
            entry.settings["code hash"] = _facts(run).get("code hash", "")
    return _rows(jobs)


def collect_all(sweep: Path, token: str) -> list[Row]:
    """With the results of earlier commands first, and a column for whatever sets them apart."""
    earlier, current = [], []
    for entry, run in _jobs(sweep):
        finished = (run / METRICS).exists()
        if finished and (entry.token != token or entry.error):  # refused now, but done before
            earlier.append((replace(entry, error=None), run))
        if entry.token == token:
            current.append((entry, run))
    if not earlier:
        return collect(sweep, token)
    jobs = earlier + current
    facts = [_facts(run) for _, run in jobs]
    columns = dict.fromkeys(key for entry, _ in jobs for key in entry.settings)
    known = [fact for fact in facts if fact]
    for key in dict.fromkeys(key for fact in known for key in fact):
        if len({fact.get(key) for fact in known}) > 1:
            columns[key] = None
    for (entry, _), fact in zip(jobs, facts, strict=True):
        values = {key: fact.get(f"{key}.name", "") for key in columns} | entry.settings | fact
        entry.settings = {key: values[key] for key in columns}
    return _rows(jobs)


def _jobs(sweep: Path) -> list[tuple[Entry, Path]]:
    jobs = [(entry, run) for run in sorted(sweep.glob("*/")) if (entry := _entry(run / JOB))]
    return sorted(jobs, key=lambda job: (job[0].token, job[0].number))


def _entry(file: Path) -> Entry | None:
    """A job whose record is damaged is left as it is, and trained again in another folder."""
    try:
        return Entry(**read_json(file))
    except (UserError, TypeError):
        return None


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
        settings = {key: value for key, value in entry.settings.items() if key != "seed"}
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
