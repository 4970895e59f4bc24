"""Vectors, sequences and images, from arrays or from image files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handgrad.devices.cache import cache_folder
from handgrad.errors import UserError
from handgrad.inputs.arrays import images, npz
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.labels import Labels
from handgrad.inputs.preparation import Preparation
from handgrad.inputs.scaling import FAR, SAME_UNITS, Scaler
from handgrad.inputs.splits import Dense, masked
from handgrad.inputs.targets import Classes, Values
from handgrad.models.data_shape import DataShape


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


def real_steps(given: npz.Arrays) -> np.ndarray | None:
    """(examples, steps), false in the padding."""
    if given.lengths is None:
        return None
    return np.arange(given.x.shape[1]) < given.lengths[:, None]


def class_labels(given: npz.Arrays, y: np.ndarray, every_step: bool) -> Labels:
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
    npz.require_finite(y, given.lengths if every_step else None, f"{given.source}: y")
    return as_labels(y, counted)


def is_one_hot(y: np.ndarray) -> bool:
    binary = y.ndim > 1 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all()
    return bool(binary and y.shape[-1] > 1 and (y.sum(axis=-1) == 1).all())


def target_values(given: npz.Arrays, y: np.ndarray, every_step: bool) -> Tensor:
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
    rounds_pixels: bool = False  # to 8 bits, as format 1 did

    @property
    def data_shape(self) -> DataShape:
        size = self.targets.size
        return DataShape(tuple(self.shape), size, padded=self.padded, every_step=self.every_step)

    def decisions(self) -> dict[str, Any]:
        return {"rounds_pixels": True} if self.rounds_pixels else {}

    def read(self, source: Any, asked: FileFormat, labelled: bool, notes: list[str]) -> Dense:
        if not isinstance(source, str | Path):
            named = source if isinstance(source, Mapping) else {"x": source}
            split = self.as_split(npz.checked(named, "the input"), labelled)
        elif (path := Path(source).expanduser()).is_dir() or path.suffix.lower() in images.SUFFIXES:
            split = self._read_images(path, labelled, notes)
        else:
            found = npz.read_arrays(path, notes)
            suffix = "_test" if labelled and "x_test" in found else ""
            if found.keys() & {"x_test", "x_val"}:
                notes.append(f"read x{suffix} of {path}")
            split = self.as_split(npz.checked(found, str(path), suffix), labelled)
        if self._is_on_another_scale(split):
            notes.append(f"the input is on another scale than in training: {SAME_UNITS}")
        return split

    def _is_on_another_scale(self, split: Dense) -> bool:
        rows = split.rows[: max(1, min(1000, 2**22 // split.x[0].numel()))]
        lengths = None if split.lengths is None else split.lengths[rows]
        seen = Scaler.fit(split.scale(split.x[rows]), torch.arange(len(rows)), lengths)
        enough = split.x.numel() > 30 * len(seen.std)
        shifted = np.median(np.abs(seen.mean)) > FAR
        return bool(shifted or (enough and not 1 / FAR < np.median(seen.std) < FAR))

    def as_split(self, given: npz.Arrays, labelled: bool) -> Dense:
        x, lengths = given.x, given.lengths
        if self.shape[0] == 1 and list(x.shape[1:]) == self.shape[1:]:
            x = x[:, None]  # grey images without their channel
        sequences = x.ndim == 3 and (self.padded or self.every_step)  # they may have any length
        found: list[Any] = list(x.shape[1:])
        expected: list[Any] = list(self.shape)
        if sequences:
            found[0] = expected[0] = "steps"
        if found != expected:
            wanted = ", ".join(map(str, expected))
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

    def _targets(self, given: npz.Arrays) -> Tensor:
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
        npz.require_finite(y, given.lengths if self.every_step else None, f"{given.source}: y")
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
        pixels = images.decode(
            files, self.shape[1], self.shape[2], cache_folder(), self.rounds_pixels
        )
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
