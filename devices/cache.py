"""The folders in which handgrad keeps what it need not fetch or find out twice."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_run_folders: list[Path] = []


def cache_folder() -> Path:
    """For downloads, images that do not fit in memory, and the verdicts on a GPU's kernels."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "handgrad"


def verdict_folders() -> tuple[Path, ...]:
    """A run's own verdicts come before the machine's."""
    return *_run_folders[-1:], cache_folder() / "kernels"


def current_run() -> Path | None:
    return _run_folders[-1] if _run_folders else None


@contextmanager
def keeping_verdicts_in(folder: Path) -> Iterator[None]:
    _run_folders.append(folder.absolute())
    try:
        yield
    finally:
        _run_folders.pop()
