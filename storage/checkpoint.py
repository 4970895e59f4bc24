"""Reads checkpoints. They hold plain data alone, so opening one runs nobody's code."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from torch import nn

from handgrad.errors import UserError
from handgrad.models.building import build_model, trusted_folders
from handgrad.models.recurrent.marks import require_same_cells
from handgrad.storage.files import CHECKPOINTS
from handgrad.storage.preparation import Preparation, restore

FORMAT_VERSION = 1


@dataclass
class Checkpoint:
    path: Path
    content: dict[str, Any]  # Lightning's keys, and those that docs/runs.md lists
    preparation: Preparation

    @property
    def config(self) -> dict[str, Any]:
        return self.content["config"]

    def model(self, trust: Sequence[str]) -> nn.Module:
        """With its trained weights, in evaluation mode."""
        settings = self.config["model"]
        folders = trusted_folders(settings["name"], trust)
        with torch.random.fork_rng([]):
            model = build_model(settings, self.preparation.form, None, folders)
        require_same_cells(model, self.content["cells"], self.path)
        stored = self.content["state_dict"].items()
        weights = {k.removeprefix("model."): v for k, v in stored if k.startswith("model.")}
        if any(tensor.dtype == torch.float64 for tensor in weights.values()):
            model.double()
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            cause = str(error).splitlines()[-1].strip()
            raise UserError(
                f"the weights in {self.path} do not fit {settings['name']}: {cause}"
            ) from error
        return model.eval()


def read_checkpoint(run: str | Path) -> Checkpoint:
    """`run` is a checkpoint, or a run folder, which stands for its best one."""
    path = Path(run).expanduser()
    if path.is_dir():
        path = path / CHECKPOINTS / "best.ckpt"
        if not path.exists():
            raise UserError(
                f"{run} has no {CHECKPOINTS}/best.ckpt: give the folder of one run that "
                "has saved it"
            )
    try:
        with ZipFile(path) as archive:  # torch.load would not notice a changed byte
            if archive.testzip():
                raise BadZipFile
        content = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} holds more than plain data, and could run code: not opened"
        ) from error
    except (BadZipFile, RuntimeError, EOFError) as error:
        raise UserError(f"{path} is truncated or damaged") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    if not isinstance(content, dict) or "format_version" not in content:
        raise UserError(f"{path} is not a checkpoint of `handgrad train`")
    if content["format_version"] != FORMAT_VERSION:
        raise UserError(
            f"{path} has format {content['format_version']}, from a later handgrad: upgrade"
        )
    try:
        return Checkpoint(path, content, restore(content["preparation"]))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: its preparation cannot be read") from error
