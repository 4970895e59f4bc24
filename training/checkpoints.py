"""best.ckpt and last.ckpt: plain data, written so that a failure never damages the old file."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from handgrad.storage.files import replacing


class SafeCheckpointIO(TorchCheckpointIO):
    """Adds `extras` to each checkpoint. Lightning's own save stages the file in the
    temporary folder and may copy it over the target, so a full disk can destroy both.
    """

    def __init__(self, extras: dict[str, Any]) -> None:
        super().__init__()
        self.extras = extras

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        content = io.BytesIO()  # torch.save reports a full disk as an unrelated RuntimeError
        torch.save(checkpoint | self.extras, content)
        with replacing(Path(path)) as file:
            file.write(content.getbuffer())


def best_and_last(folder: Path, monitor: str, mode: str) -> tuple[ModelCheckpoint, ModelCheckpoint]:
    """Two callbacks, because one with `monitor` writes its `last` only when the score improves."""
    best = ModelCheckpoint(folder, "best", monitor, mode=mode, enable_version_counter=False)
    return best, ModelCheckpoint(folder, "last", enable_version_counter=False)
