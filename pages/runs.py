"""What a report needs from a run folder, whether the run has finished, is going or was killed."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonpath
from pathlib import Path
from typing import Any, TypeVar

import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from handgrad.errors import UserError
from handgrad.gradients.diagnosis import Finding, diagnose
from handgrad.gradients.history import History
from handgrad.storage import files

EVENTS = "events.out.tfevents.*"
MOST_RUNS = 64
T = TypeVar("T")


@dataclass
class StoredRun:
    label: str
    settings: dict[str, Any]  # by dotted key
    metrics: dict[str, float | None]
    curves: dict[str, tuple[list[int], list[float]]]  # steps and values, by tag
    histories: list[History]  # one for each optimizer
    findings: list[Finding]
    ended: bool


def read_runs(paths: Sequence[Path]) -> list[StoredRun]:
    """Each path is a run folder, or a folder of them such as a sweep's."""
    folders: dict[Path, None] = {}
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder: give a run folder, such as one in outputs/")
        depths = (sorted(path.glob("*/" * depth + EVENTS)) for depth in range(4))
        if not (found := [file.parent.resolve() for files_there in depths for file in files_there]):
            raise UserError(f"{path} holds no run: it has no TensorBoard event file")
        folders |= dict.fromkeys(found)
    if len(folders) > MOST_RUNS:
        raise UserError(f"that is {len(folders)} runs, and a report takes {MOST_RUNS}: name fewer")
    base = commonpath([folder.parent for folder in folders])
    return [_read(folder, str(folder.relative_to(base))) for folder in folders]


def _read(folder: Path, label: str) -> StoredRun:
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    curves = {}
    for tag in events.Tags()["scalars"]:
        curves[tag] = [e.step for e in events.Scalars(tag)], [e.value for e in events.Scalars(tag)]
    histories = [History.read(file) for file in sorted(folder.glob(files.HISTORY.format("*")))]
    settings = _optional(
        folder / files.CONFIG, lambda values: files.dotted(values or {}), yaml.safe_load
    )
    metrics = _optional(folder / files.METRICS, lambda m: {k: v and float(v) for k, v in m.items()})
    stored = _optional(folder / files.DIAGNOSIS, lambda found: [Finding(**f) for f in found])
    findings = [f for history in histories for f in diagnose(history)] if stored is None else stored
    ended = stored is not None or settings is None  # only handgrad's own runs say that they ended
    return StoredRun(label, settings or {}, metrics or {}, curves, histories, findings, ended)


def _optional(
    path: Path, convert: Callable[[Any], T], parse: Callable[[bytes], Any] = json.loads
) -> T | None:
    try:
        return convert(parse(path.read_bytes())) if path.exists() else None
    except (ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"{path} is damaged: move it away to report without it") from error
