"""Where a run goes on from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from handgrad.conf.schema import CHANGEABLE
from handgrad.errors import UserError
from handgrad.storage import files
from handgrad.storage.checkpoint import Checkpoint, read_checkpoint, write_checkpoint


def starting_point(folder: Path) -> Checkpoint | None:
    """The latest checkpoint, or None if the run never saved one."""
    last, best = (folder / files.CHECKPOINTS / f"{name}.ckpt" for name in ("last", "best"))
    if last.exists():
        return read_checkpoint(last)
    if best.exists():
        checkpoint = read_checkpoint(best)
        # best.ckpt is written first, so a kill after the first epoch may leave only that file.
        if checkpoint.content["epoch"] > 0:
            raise UserError(
                f"{last} is missing: to go on from the best checkpoint, copy that there"
            )
        return checkpoint
    return None


def require_same_run(
    folder: Path, start: Checkpoint | None, settings: Mapping[str, Any], fingerprint: str
) -> None:
    """Refuse to go on in `folder` with other data or settings than its run began with."""
    if start is None:
        record = folder / files.RECORD
        if record.exists() and files.read_json(record)["fingerprint"] != fingerprint:
            raise UserError(
                f"the data has changed since {folder} began: restore it, or start a new run"
            )
        return
    # With a checkpoint, the data was already compared with it while being read.
    current = files.dotted(settings)
    for key, value in files.dotted(start.config).items():
        if current.get(key) != value and key not in (*CHANGEABLE, "run_dir", "show"):
            raise UserError(
                f"{folder / files.CONFIG} no longer has {key}: {value}, as the checkpoint does"
            )
    epochs_done = start.content["epoch"] + 1
    if epochs_done > settings["trainer"]["max_epochs"]:
        raise UserError(
            f"{folder} has done {epochs_done} epochs: trainer.max_epochs cannot be fewer"
        )


def mend_best(start: Checkpoint) -> Checkpoint:
    """A run ends by testing best.ckpt. If that file is lost, `start` takes its place."""
    best = start.path.with_name("best.ckpt")
    progress = start.content["callbacks"]["Checkpoints"]
    # There is no best checkpoint before the first epoch ends.
    if progress["best"] is None or _opens(best):
        return start
    within_an_epoch = bool(progress["processes"][0]["task"]["metrics"])
    if progress["waited"] == 0 and not within_an_epoch:
        print(f"{best} was damaged or missing, and is restored from its equal, last.ckpt")
    else:
        print(f"{best} was damaged or missing: the best checkpoint is now chosen from here on")
        progress["best"], progress["waited"] = None, 0
    write_checkpoint(start.content, start.path, best)
    return start


def _opens(path: Path) -> bool:
    try:
        read_checkpoint(path)
    except UserError:
        return False
    return True
