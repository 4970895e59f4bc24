"""Reads the idx files that MNIST and its relatives come in."""

import gzip
import struct
import zlib
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from handgrad.errors import UserError

MOST_BYTES = 2**31  # forty times MNIST's training images


def find(folder: Path, name: str) -> Path | None:
    """The file `name` in `folder`, compressed or not, however it was spelt on unpacking."""
    spellings = {name, f"{name}.gz"}
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    matches = (
        f for f in files if f.name.lower().replace(".idx", "-idx") in spellings and f.is_file()
    )
    return next(matches, None)


def read(path: Path, dimensions: int) -> Tensor:
    """An array of bytes with that many dimensions."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions or 0 in shape:
                raise UserError(f"{path} is not an idx file of this kind: get it again")
            if prod(shape) > MOST_BYTES:
                raise UserError(f"{path} holds {prod(shape):,} bytes, over the limit of 2 GiB")
            data = bytearray(file.read(prod(shape) + 1))
    except (EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is truncated or damaged: get it again") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    if len(data) != prod(shape):
        fault = "truncated" if len(data) < prod(shape) else "longer than its header says"
        raise UserError(f"{path} is {fault}: get it again")
    return torch.frombuffer(data, dtype=torch.uint8).view(shape)
