"""The files of a run folder. Each is replaced whole or not at all."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import yaml

from handgrad.errors import UserError

CONFIG = "config.yaml"  # every setting, resolved
METRICS = "metrics.json"  # the results: there once the run has finished
RECORD = "run.json"  # what ran: engine, device, versions
HISTORY = "gradients{}.jsonl"  # what the gradient monitor measured, for each optimizer
DIAGNOSIS = "diagnosis.json"
CHECKPOINTS = "checkpoints"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, sync, then rename: a kill or a full disk leaves the old file whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_yaml(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def write_json(path: Path, values: Any) -> None:
    write_text(path, as_json(values) + "\n")


def as_json(values: Any) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = json.loads(json.dumps(values), parse_constant=lambda name: None)
    return json.dumps(finite, indent=2, ensure_ascii=False)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
