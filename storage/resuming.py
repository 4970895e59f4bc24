"""Where a run goes on from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from handgrad.conf.schema import CHANGEABLE
from handgrad.errors import UserError
from handgrad.storage import files
from handgrad.storage.checkpoint import read_checkpoint


def starting_point(
    folder: Path, settings: Mapping[str, Any], fingerprint: str
) -> dict[str, Any] | None:
    """The latest checkpoint's content, or None if the run never saved one."""
    last, best = (folder / files.CHECKPOINTS / f"{name}.ckpt" for name in ("last", "best"))
    record = folder / files.RECORD
    content = (
        read_checkpoint(last if last.exists() else best).content
        if last.exists() or best.exists()
        else None
    )
    if (
        content and not last.exists() and content["epoch"] > 0
    ):  # the first best comes before any last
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
    return content
