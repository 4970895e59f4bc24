"""The files of a run folder. Each is replaced whole or not at all."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import yaml

from handgrad.errors import UserError

CONFIG = "config.yaml"  # every setting, resolved
METRICS = "metrics.json"  # the results: there once the run has finished
RECORD = "run.json"  # what ran: engine, device, versions, and a hash of the data
HISTORY = "gradients{}.jsonl"  # what the gradient monitor measured, for each optimizer
DIAGNOSIS = "diagnosis.json"
SOURCE = "source"  # a copy of the files that hold the user's own model
KERNELS = "kernels"  # on a GPU, which form of each cell's kernels the run uses
CHECKPOINTS = "checkpoints"


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, sync, then rename: a kill or a full disk leaves the old file whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # a kill may have left it
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_yaml(path: Path, values: Mapping[str, Any]) -> None:
    write_text(path, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def write_json(path: Path, values: Any) -> None:
    write_text(path, as_json(values) + "\n")


def as_json(values: Any) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = json.loads(json.dumps(values), parse_constant=lambda name: None)
    return json.dumps(finite, indent=2, ensure_ascii=False)


def read_json(path: Path) -> Any:
    return _read(path, json.loads)


def read_settings(run: Path) -> dict[str, Any]:
    """As plain data: nothing in the file is resolved, imported or run."""
    settings = _read(run / CONFIG, yaml.safe_load)
    if not isinstance(settings, dict):
        raise UserError(f"{run / CONFIG} holds no settings: start a new run")
    return settings


def _read(path: Path, parse: Callable[[bytes], Any]) -> Any:
    try:
        return parse(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} is damaged, or holds more than plain data") from error


def dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Each group's keys as `group.key`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            flat[name] = value
    return flat
