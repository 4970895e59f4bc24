"""The files of a run folder. Each is replaced whole or not at all."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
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


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """Keep a spreadsheet from running a user's text as a formula."""
    risky = isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if risky and not re.fullmatch(r"[+-][\d.]+(e[+-]?\d+)?", str(cell)) else cell
