"""Reads checkpoints. They hold plain data alone, so opening one runs nobody's code."""

import io
import pickle
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from torch import nn

from handgrad.conf.model_schema import source_name
from handgrad.errors import UserError
from handgrad.inputs.kinds import restore
from handgrad.inputs.preparation import Preparation
from handgrad.models.building import build_model, source_of
from handgrad.models.fingerprint import Fingerprint
from handgrad.models.importing import trusted_folders
from handgrad.storage.files import CHECKPOINTS, SOURCE, replacing
from handgrad.storage.migration import from_format_1

FORMAT_VERSION = 2


@dataclass
class Checkpoint:
    path: Path
    content: dict[str, Any]  # Lightning's keys, and those that docs/runs.md lists
    preparation: Preparation

    @property
    def config(self) -> dict[str, Any]:
        return self.content["config"]

    def require_same_code(self, now: Fingerprint) -> None:
        """Refuse a model whose code has been edited since this checkpoint was written."""
        then = Fingerprint(**self.content["code"])
        run = self.path.parent.parent if self.path.parent.name == CHECKPOINTS else self.path
        if now.source and not then.source:
            name = source_name(self.config["model"])
            print(f"{run} is too old to tell whether {name} has been edited", file=sys.stderr)
        edited = now.change_since(then)
        if not edited:
            return
        fixes = ["undo the edit"]
        if now.source != then.source:
            for copy in self._stored_sources(run):
                fixes.append(f"use the run's own copy with --trust {shlex.quote(str(copy))}")
        fixes.append("or train in a new run_dir")
        raise UserError(f"{edited} {run} was trained with: {', '.join(fixes)}")

    def _stored_sources(self, run: Path) -> list[Path]:
        """The run's copy of the user's module, which was either a package or a single file."""
        module_name = source_name(self.config["model"]).partition(":")[0]
        module = run / SOURCE / module_name.replace(".", "/")
        candidates = (module / "__init__.py", module.with_suffix(".py"))
        return [file for file in candidates if file.exists()]

    def model(self, trust: Sequence[str]) -> nn.Module:
        """Build the model, with its trained weights and in evaluation mode."""
        settings = self.config["model"]
        name = source_name(settings)
        folders = trusted_folders(name, trust)
        with torch.random.fork_rng([]):
            model = build_model(settings, self.preparation.data_shape, None, folders)
        source = source_of(name, folders)
        self.require_same_code(Fingerprint.of(model, self.preparation.data_shape, name, source))
        stored = self.content["state_dict"].items()
        weights = {k.removeprefix("model."): v for k, v in stored if k.startswith("model.")}
        if any(tensor.dtype == torch.float64 for tensor in weights.values()):
            model.double()
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            cause = str(error).splitlines()[-1].strip()
            raise UserError(f"the weights in {self.path} do not fit {name}: {cause}") from error
        return model.eval()


def write_checkpoint(content: dict[str, Any], *paths: Path) -> None:
    """Replace each file whole. Lightning's own save may copy over the old file, and lose both."""
    # Saving to memory first matters, because torch.save hides a full disk in a RuntimeError.
    saved = io.BytesIO()
    torch.save(content, saved)
    for path in paths:
        with replacing(path) as file:
            file.write(saved.getbuffer())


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
        raise UserError(f"{path} is truncated or damaged{_other_checkpoint(path)}") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    if not isinstance(content, dict) or "format_version" not in content:
        raise UserError(f"{path} is not a checkpoint of `handgrad train`")
    if content["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format {content['format_version']}, from a later handgrad: upgrade"
        )
    try:
        if content["format_version"] == 1:
            content = from_format_1(content)
        return Checkpoint(path, content, restore(content["preparation"]))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: its preparation cannot be read") from error


def _other_checkpoint(damaged: Path) -> str:
    """The end of an error message, which says how to use the checkpoint that is left."""
    last, best = damaged.with_name("last.ckpt"), damaged.with_name("best.ckpt")
    if damaged == best and last.exists():
        return f": name {last} instead"
    if damaged == last and best.exists():
        return f": to go on from the best checkpoint, copy {best} over it"
    return ""
