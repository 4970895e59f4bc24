"""Where a run goes on from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from handgrad.conf.schema import CHANGEABLE
from handgrad.errors import UserError
from handgrad.storage import files
from handgrad.storage.checkpoint import Checkpoint, read_checkpoint, write_checkpoint


def starting_point(
    folder: Path, settings: Mapping[str, Any], fingerprint: str
) -> Checkpoint | None:
    """The latest checkpoint, or None if the run never saved one."""
    last, best = (folder / files.CHECKPOINTS / f"{name}.ckpt" for name in ("last", "best"))
    record = folder / files.RECORD
    saved = [path for path in (last, best) if path.exists()]
    checkpoint = read_checkpoint(saved[0]) if saved else None
    content = checkpoint.content if checkpoint else None
    # The very first best.ckpt is written just before the first last.ckpt.
    if content and not last.exists() and content["epoch"] > 0:
        raise UserError(f"{last} is missing: to go on from the best checkpoint, copy that there")
    known = content or (files.read_json(record) if record.exists() else {})
    if known.get("fingerprint", fingerprint) != fingerprint:
        raise UserError(
            f"the data has changed since {folder} began: restore it, or start a new run"
        )
    now, then = files.dotted(settings), files.dotted(content["config"] if content else {})
    for key, value in then.items():
        if now.get(key) != value and key not in (*CHANGEABLE, "run_dir", "show"):
            raise UserError(
                f"{folder / files.CONFIG} no longer has {key}: {value}, as the checkpoint does"
            )
    if content and content["epoch"] >= settings["trainer"]["max_epochs"]:
        raise UserError(
            f"{folder} has done {content['epoch'] + 1} epochs: trainer.max_epochs cannot be fewer"
        )
    return checkpoint


def mend_best(start: Checkpoint) -> Checkpoint:
    """A run ends by testing best.ckpt. If that file is lost, `start` takes its place."""
    best, progress = start.path.with_name("best.ckpt"), start.content["callbacks"]["Checkpoints"]
    if progress["best"] is None or _opens(best):  # there is no best before the first epoch ends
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
