"""NumPy's .npz and .npy files, without pickles."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
from numpy.lib import format as npy

from handgrad.errors import UserError
from handgrad.inputs.files import existing_file

MOST_BYTES = 2**33  # of all the arrays, unpacked
SUFFIXES = {"": "", "train": "", "test": "_test"} | dict.fromkeys(
    ("val", "valid", "validation"), "_val"
)
NAME = re.compile(r"(?P<array>x|y|lengths)(_(?P<part>\w+))?|(?P<first>\w+)_(?P<last>x|y|lengths)")


@dataclass
class Arrays:
    source: str
    x: np.ndarray
    y: np.ndarray | None
    lengths: np.ndarray | None


def read_arrays(path: str | Path, notes: list[str]) -> dict[str, np.ndarray]:
    """x, y and lengths, perhaps with _val or _test behind. A .npy file is x."""
    path = existing_file(path, MOST_BYTES)
    try:
        if not is_zipfile(path):
            with path.open("rb") as file:
                return {"x": _read(file, f"{path}", MOST_BYTES)}
        found: dict[str, np.ndarray] = {}
        with ZipFile(path) as archive:
            stored = [name.removesuffix(".npy") for name in archive.namelist()]
            for member, name in zip(archive.namelist(), stored, strict=True):
                if (key := _usual_name(name)) in found:
                    raise UserError(f"{path} has two arrays that could be {key}: keep one")
                if key:
                    room = MOST_BYTES - sum(array.nbytes for array in found.values())
                    with archive.open(member) as file:
                        found[key] = _read(file, f"{path}: {name}", room)
    except UserError:
        raise
    except (ValueError, EOFError, BadZipFile, zlib.error, TokenError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or is not an .npz or .npy file") from error
    if "x" not in found:
        names = ", ".join(stored[:20]) or "nothing"
        raise UserError(f"{path} has no array x; it has {names}: use np.savez(file, x=x, y=y)")
    if others := [name for name in stored if not _usual_name(name)]:
        notes.append(f"not used in {path}: {', '.join(others[:20])}")
    return found


def _usual_name(name: str) -> str | None:
    """`X_train` is x, and `valid_y` is y_val."""
    if match := NAME.fullmatch(name.lower()):
        part = match["part"] or match["first"] or ""
        if part in SUFFIXES:
            return (match["array"] or match["last"]) + SUFFIXES[part]
    return None


def _read(file: IO[bytes], place: str, room: int) -> np.ndarray:
    header = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = header(file)
    if dtype.hasobject:
        raise UserError(f"{place} holds pickled objects: save numbers or strings, padded if ragged")
    if prod(shape) * dtype.itemsize > room:
        raise UserError(f"{place} has the shape {shape}, which takes the file over 8 GiB")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def checked(found: Mapping[str, Any], source: str, suffix: str = "") -> Arrays:
    """`x`, `y` and `lengths`, or those with the `suffix`, once they agree with each other."""
    x = np.asarray(found[f"x{suffix}"])
    y, lengths = (
        np.asarray(found[key]) if key in found else None
        for key in (f"y{suffix}", f"lengths{suffix}")
    )
    if x.dtype.kind not in "biuf":
        raise UserError(f"{source}: x{suffix} must hold real numbers, not {x.dtype}")
    if not 1 <= x.ndim <= 4 or x.size == 0:
        raise UserError(
            f"{source}: x{suffix} has the shape {x.shape}, and needs (N, features), "
            "(N, steps, features) or (N, channels, height, width)"
        )
    if x.dtype not in (np.uint8, np.int8, np.int16, np.int32, np.int64, np.float32, np.float64):
        x = x.astype(np.float32 if x.dtype.itemsize < 4 else np.float64)  # what torch can index
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim == 4 and x.shape[3] in (1, 3, 4) and min(x.shape[1:3]) > 4:
        x = x.transpose(0, 3, 1, 2)  # no image is 3 pixels wide: its channels came last
    for name, array in (("y", y), ("lengths", lengths)):
        if array is not None and array.shape[:1] != x.shape[:1]:
            raise UserError(
                f"{source}: x{suffix} has {len(x)} examples, and {name}{suffix} the shape "
                f"{array.shape}"
            )
    if lengths is not None:
        if x.ndim != 3 or lengths.ndim != 1 or lengths.dtype.kind not in "iuf":
            raise UserError(
                f"{source}: lengths{suffix} must be (N,), for x of (N, steps, features)"
            )
        if (wrong := ~np.isin(lengths, np.arange(1, x.shape[1] + 1))).any():
            row = wrong.argmax()
            raise UserError(
                f"{source}: lengths{suffix}[{row}] is {lengths[row]}, not from 1 to {x.shape[1]}"
            )
        lengths = lengths.astype(np.int64)
    require_finite(x, lengths, f"{source}: x{suffix}")
    return Arrays(source, x, y, lengths)


def require_finite(array: np.ndarray, lengths: np.ndarray | None, place: str) -> None:
    """Padding may hold anything."""
    if array.dtype.kind == "f":
        wrong = ~np.isfinite(array)
        if lengths is not None:
            wrong[np.arange(array.shape[1]) >= lengths[:, None]] = False
        if wrong.any():
            index = np.unravel_index(wrong.argmax(), wrong.shape)
            raise UserError(f"{place}[{', '.join(map(str, index))}] is {array[index]}: replace it")
