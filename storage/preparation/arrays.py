"""Vectors, sequences and images, from arrays or from image files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handgrad.errors import UserError
from handgrad.models.form import Form
from handgrad.readers import arrays, images
from handgrad.readers.columns import Labels
from handgrad.readers.files import Spelling
from handgrad.storage.folders import cache_folder
from handgrad.storage.parts import Dense, masked
from handgrad.storage.preparation.base import Preparation
from handgrad.storage.preparation.scaling import FAR, Scaler
from handgrad.storage.preparation.targets import Classes, Values


def as_labels(y: np.ndarray, counted: np.ndarray | None = None) -> Labels:
    """Only the labels where `counted` is true."""
    counted = np.ones(y.shape, bool) if counted is None else counted
    names, codes = np.unique(y[counted], return_inverse=True)
    every = np.full(y.shape, -1)
    every[counted] = codes
    if y.dtype.kind == "f":
        return Labels([f"{name:.15g}" for name in names], every)
    return Labels(
        [n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names], every
    )


def real_steps(given: arrays.Arrays) -> np.ndarray | None:
    """(examples, steps), false in the padding."""
    if given.lengths is None:
        return None
    return np.arange(given.x.shape[1]) < given.lengths[:, None]


def class_labels(given: arrays.Arrays, y: np.ndarray, every_step: bool) -> Labels:
    """From y of (N,), (N, 1) or one-hot rows, and likewise with a target at each step."""
    counted = real_steps(given) if every_step else None
    if y.ndim == 2 + every_step and y.shape[-1] == 1:
        y = y[..., 0]
    elif y.ndim == 2 + every_step and is_one_hot(y if counted is None else y[counted]):
        y = y.argmax(axis=-1)
    if y.shape != given.x.shape[: 1 + every_step]:
        raise UserError(
            f"{given.source}: classes need y of the shape {given.x.shape[: 1 + every_step]}, and "
            f"it has {y.shape}: if it holds values, set data.task=regression"
        )
    arrays.require_finite(y, given.lengths if every_step else None, f"{given.source}: y")
    return as_labels(y, counted)


def is_one_hot(y: np.ndarray) -> bool:
    binary = y.ndim > 1 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all()
    return bool(binary and y.shape[-1] > 1 and (y.sum(axis=-1) == 1).all())


def target_values(given: arrays.Arrays, y: np.ndarray, every_step: bool) -> Tensor:
    """(N, values) or (N, steps, values)."""
    if y.dtype.kind not in "biuf":
        raise UserError(f"{given.source}: regression needs numbers in y, not {y.dtype}")
    if y.ndim > 2 + every_step or y.shape[: 1 + every_step] != given.x.shape[: 1 + every_step]:
        raise UserError(f"{given.source}: y's shape {y.shape} does not fit x's, {given.x.shape}")
    return torch.from_numpy(y.astype(np.float64).reshape(*y.shape[: 1 + every_step], -1))


@dataclass
class ArrayPreparation(Preparation, kind="arrays"):
    shape: list[int]
    scaler: Scaler
    targets: Classes | Values
    padded: bool = False
    every_step: bool = False
    white: float | None = None  # a white pixel's value, if the examples are pictures

    @property
    def form(self) -> Form:
        size = self.targets.size
        return Form(tuple(self.shape), size, padded=self.padded, every_step=self.every_step)

    def read(self, source: Any, spelling: Spelling, labelled: bool, notes: list[str]) -> Dense:
        if isinstance(source, str | Path):
            path = Path(source).expanduser()
            if path.is_dir() or path.suffix.lower() in images.SUFFIXES:
                return self._read_images(path, labelled, notes)
            found = arrays.read_arrays(path)
            suffix = "_test" if labelled and "x_test" in found else ""
            notes.extend(f"read x{suffix} of {path}" for _ in found.keys() & {"x_test"})
            given = arrays.checked(found, str(path), suffix)
        else:
            given = arrays.checked(
                source if isinstance(source, Mapping) else {"x": source}, "the input"
            )
        part = self.part(given, labelled)
        seen = Scaler.fit(part.x, part.rows[:1000], part.lengths)
        shift = np.abs(np.subtract(seen.mean, self.scaler.mean)) / self.scaler.std
        spread = np.median(np.divide(seen.std, self.scaler.std))
        if np.median(shift) > FAR or (
            part.x.numel() > 30 * len(seen.std) and not 1 / FAR < spread < FAR
        ):
            notes.append(
                f"x in {given.source} is on another scale than in training: are the units the same?"
            )
        return part

    def part(self, given: arrays.Arrays, labelled: bool) -> Dense:
        x, lengths = given.x, given.lengths
        if self.shape[0] == 1 and list(x.shape[1:]) == self.shape[1:]:
            x = x[:, None]  # grey images without their channel
        sequences = x.ndim == 3 and (self.padded or self.every_step)  # they may have any length
        if (
            x.ndim != len(self.shape) + 1
            or list(x.shape[1 + sequences :]) != self.shape[sequences:]
        ):
            wanted = ", ".join(map(str, ["steps"] * sequences + self.shape[sequences:]))
            raise UserError(
                f"{given.source}: x has the shape {x.shape}, and the model takes (N, {wanted})"
            )
        if self.padded and lengths is None:
            lengths = np.full(len(x), x.shape[1])
        if not self.padded and lengths is not None and (lengths < x.shape[1]).any():
            raise UserError(
                f"{given.source} has lengths, and the model was trained without padding"
            )
        return Dense(
            rows=torch.arange(len(x)),
            x=torch.from_numpy(np.require(x, requirements=["C", "W"])),
            y=self._targets(given) if labelled else torch.zeros(len(x)),
            lengths=torch.from_numpy(lengths) if self.padded else None,
            scale=self.scaler,
        )

    def _targets(self, given: arrays.Arrays) -> Tensor:
        if (y := given.y) is None:
            raise UserError(f"{given.source} has no array y with the targets")
        if isinstance(self.targets, Classes):
            labels = class_labels(given, y, self.every_step)
            steps = labels.codes[0].size
            return self.targets.encode(labels, lambda flat: f"{given.source}: y[{flat // steps}]")
        values = target_values(given, y, self.every_step)
        if values.shape[-1] != self.targets.size:
            raise UserError(
                f"{given.source}: y's shape is {y.shape}, and the model gives "
                f"{self.targets.size} values"
            )
        arrays.require_finite(y, given.lengths if self.every_step else None, f"{given.source}: y")
        real = real_steps(given) if self.every_step else None
        scaled = self.targets.scaler(values)
        return scaled if real is None else masked(scaled, torch.from_numpy(~real))

    def _read_images(self, path: Path, labelled: bool, notes: list[str]) -> Dense:
        if self.white is None:
            raise UserError(f"this model was trained on arrays: give an .npz file, not {path}")
        files, y = images.find_images(path), None
        if labelled and isinstance(self.targets, Classes):
            files, names = images.by_class(path, notes)
            y = self.targets.encode(as_labels(np.array(names)), lambda row: str(files[row].parent))
        pixels = images.decode(files, self.shape[1], self.shape[2], cache_folder())
        return self.pictures(pixels, files, torch.zeros(len(files)) if y is None else y)

    def pictures(self, pixels: np.ndarray, files: list[Path], y: Tensor) -> Dense:
        rows, names = torch.arange(len(files)), list(map(str, files))
        return Dense(
            rows=rows,
            x=torch.from_numpy(pixels),
            y=y,
            scale=self._scale_pixels,
            key="file",
            keys=names,
        )

    def _scale_pixels(self, rgb: Tensor) -> Tensor:
        x = rgb.float() * ((self.white or 255) / 255)
        return self.scaler(x.mean(dim=1, keepdim=True) if self.shape[0] == 1 else x)
