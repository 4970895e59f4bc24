"""A sweep's folder holds one run folder for each job. These are the records that tell them apart.

With them, a sweep that is started again finds the jobs that it has already done.
"""

import hashlib
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from handgrad.errors import UserError
from handgrad.storage.files import dotted, read_json, read_settings, write_json
from handgrad.storage.folders import safe_name

SWEEP = "multirun.yaml"  # Hydra's record of the sweep
JOB = "job.json"  # in each job's folder: its `Entry`
# These settings do not change a run's results.
NO_EFFECT = ("run_dir", "show", "trainer.checkpoint_minutes", "data.num_workers")


@dataclass
class Entry:
    """What a job's folder says of its place in the sweep."""

    token: str  # a random name for the command that last ran this job
    number: int
    settings: dict[str, str]  # the swept ones
    key: str | None = None  # a hash of all its settings, and of the user's own code
    error: str | None = None
    package: str | None = None  # a hash of handgrad's own code; format 1 has none

    @property
    def label(self) -> str:
        return ",".join(f"{key}={value}" for key, value in self.settings.items())


def key_of(settings: dict[str, Any], source: dict[str, str]) -> str:
    """A hash of all that decides a job's results.

    `source` has the hashes of the user's own files, so an edited model gets new jobs.
    """
    deciding = [(key, value) for key, value in dotted(settings).items() if key not in NO_EFFECT]
    deciding.sort()
    deciding += source.items()
    return hashlib.sha256(repr(deciding).encode()).hexdigest()[:12]


@cache
def package_hash() -> str:
    """A hash of handgrad's code that builds and trains a model, without comments or blank lines.

    It is computed once in a process, which goes on running the code that it has imported.
    """
    digest = hashlib.sha256()
    for package in ("handgrad.models", "handgrad.compiler", "handgrad.training"):
        spec: Any = find_spec(package)
        for file in sorted(Path(spec.origin).parent.rglob("*.py")):
            lines = (line.partition(b"#")[0].rstrip() for line in file.read_bytes().splitlines())
            digest.update(b"\n".join(line for line in lines if line))
    return digest.hexdigest()[:8]


def enter(sweep: Path, entry: Entry) -> Path:
    """Record a job, in the folder of an earlier one with the same settings or else in a new one."""
    folder = _earlier_folder(sweep, entry)
    if folder is None:
        folder = sweep / f"{entry.number}_{safe_name(entry.label)}"
        if folder.exists():
            folder = folder.with_name(f"{folder.name}_{entry.token[:8]}")
    write_json(folder / JOB, asdict(entry))
    return folder


def _earlier_folder(sweep: Path, entry: Entry) -> Path | None:
    if not entry.key:
        return None
    for earlier, folder in read_jobs(sweep):
        if earlier.key == entry.key and earlier.package in (None, entry.package):
            return folder
    return None


def leave(run: Path, settings: dict[str, Any]) -> None:
    """Take a job out of its sweep if it is resumed with other settings than the sweep gave it."""
    entry = _read_entry(run / JOB)
    if entry and key_of(settings, {}) != key_of(read_settings(run), {}):
        write_json(run / JOB, asdict(replace(entry, key=None, token="resumed", error=None)))


def read_jobs(sweep: Path) -> list[tuple[Entry, Path]]:
    """Each job's record and folder, grouped by the command that ran it."""
    jobs = []
    for folder in sorted(sweep.glob("*/")):
        if entry := _read_entry(folder / JOB):
            jobs.append((entry, folder))
    return sorted(jobs, key=lambda job: (job[0].token, job[0].number))


def _read_entry(file: Path) -> Entry | None:
    """A job whose record is damaged is left as it is, and trained again in another folder."""
    try:
        return Entry(**read_json(file))
    except (UserError, TypeError):
        return None
