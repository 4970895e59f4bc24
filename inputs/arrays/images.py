"""Image files of any size and colour mode, decoded once into one array."""

import os
import re
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from time import monotonic
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from handgrad.errors import UserError

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".ppm",
    ".pgm",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
)
FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP")
MOST_IN_MEMORY = 2**28  # bytes; more go to a file, which the system pages in as batches need it


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def is_image(path: Path, root: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not any(map(is_hidden, path.relative_to(root).parts))


def subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(
            path for path in folder.iterdir() if path.is_dir() and not is_hidden(path.name)
        )
    except OSError as error:
        raise UserError(f"cannot read the folder {folder}: {error.strerror}") from error


def find_images(path: Path) -> list[Path]:
    """One image, or all those in a folder and below it."""
    if not path.is_dir():
        return [path]
    walk = os.walk(path, followlinks=True)
    files = sorted(Path(folder, name) for folder, _, names in walk for name in names)
    if not (images := [file for file in files if is_image(file, path)]):
        raise UserError(f"{path} holds no image ({', '.join(SUFFIXES)})")
    return images


def by_class(root: Path, notes: list[str]) -> tuple[list[Path], list[str]]:
    """The images in `root`'s folders, and the name of each one's folder."""
    from torchvision.datasets.folder import make_dataset

    names = [folder.name for folder in subfolders(root)]
    if not names:
        raise UserError(f"{root} has no folders: put each class's images in a folder of its name")
    places = {name: place for place, name in enumerate(names)}
    files = make_dataset(root, places, is_valid_file=lambda _: True, allow_empty=True)
    images = [(Path(file), names[place]) for file, place in files if is_image(Path(file), root)]
    if not images:
        raise UserError(f"{root} has no image in its folders ({', '.join(SUFFIXES)})")
    if strays := len(files) - len(images) + sum(path.is_file() for path in root.iterdir()):
        notes.append(f"left out {strays:,} files in {root} that are not images of a class")
    return [file for file, _ in images], [name for _, name in images]


def decode(
    files: Sequence[Path], height: int, width: int, scratch: Path, to_bytes: bool = False
) -> np.ndarray:
    """(images, 3, height, width) from 0 to 255: bytes, or fractions if any image has 16 bits.

    `scratch` is the folder for a very large array.
    """
    shape = (len(files), 3, height, width)
    pixels, shown = _allocate(shape, np.dtype(np.uint8), scratch), monotonic()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        for start in range(0, len(files), 256):
            batch = files[start : start + 256]
            images = pool.map(lambda file: _read(file, height, width, to_bytes), batch)
            for place, image in enumerate(images, start):
                if image.itemsize > pixels.itemsize:
                    pixels, earlier = _allocate(shape, image.dtype, scratch), pixels
                    pixels[:place] = earlier[:place]
                pixels[place] = image
            if monotonic() - shown > 3:
                print(f"Reading images: {start:,} of {len(files):,}", file=sys.stderr, flush=True)
                shown = monotonic()
    return pixels


def _allocate(shape: tuple[int, ...], dtype: np.dtype, folder: Path) -> np.ndarray:
    if (size := prod(shape) * dtype.itemsize) <= MOST_IN_MEMORY:
        return np.empty(shape, dtype)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=folder) as file:  # it has no name, so even a kill removes it
            if hasattr(os, "posix_fallocate"):  # a full disk is an error now, not a crash later
                os.posix_fallocate(file.fileno(), 0, size)
            return np.memmap(file, dtype, "w+", shape=shape)
    except OSError as error:
        raise UserError(
            f"cannot keep {size / 2**30:.1f} GiB of images in {folder} ({error.strerror}): "
            "lower data.size, or set XDG_CACHE_HOME to a folder with room"
        ) from error


def _read(file: Path, height: int, width: int, to_bytes: bool) -> np.ndarray:
    """Upright, on white where it is transparent, and stretched to the size."""
    size = (width, height)
    try:
        with Image.open(file, formats=FORMATS) as opened:
            opened.draft(None, (2 * max(size),) * 2)  # a JPEG decodes small much faster
            deep_colour = (
                opened.mode == "RGB" and ";16" in str(opened.tile) and opened.format != "BMP"
            )
            image = ImageOps.exif_transpose(opened)
        if image.mode == "F":
            raise ValueError("its floating-point pixels have no known range")
        if image.mode.startswith("I") and to_bytes:  # convert() would clip, not scale
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        elif image.mode.startswith("I"):
            return _with_all_levels([np.asarray(image)], size).repeat(3, axis=0)
        elif deep_colour and not to_bytes:
            levels = 256 * np.asarray(image, np.float32) + _low_bytes(file)
            return _with_all_levels(list(levels.transpose(2, 0, 1)), size)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB").resize(size, Image.Resampling.BILINEAR)
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise UserError(f"{file} has over {Image.MAX_IMAGE_PIXELS:,} pixels: shrink it") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or str(error).split(" file '")[0]
        raise UserError(f"cannot read the image {file} ({cause}): replace or remove it") from error
    return np.asarray(image).transpose(2, 0, 1)


def _with_all_levels(channels: list[np.ndarray], size: tuple[int, int]) -> np.ndarray:
    """A camera with ten bits fills only the lowest 1,024 of the 65,536 levels."""
    planes = [Image.fromarray(channel.astype(np.float32) / 257) for channel in channels]
    return np.stack([np.asarray(plane.resize(size, Image.Resampling.BILINEAR)) for plane in planes])


def _low_bytes(file: Path) -> np.ndarray:
    """Pillow keeps the high byte of 16-bit colour, and with the byte order swapped the low."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}

    def swapped(mode: str) -> str:
        return re.sub(r"(?<=;16)[BLN]", lambda order: other[order[0]], mode)

    with Image.open(file, formats=FORMATS) as opened:
        for place, tile in enumerate(opened.tile):
            args: Any = tile.args
            args = swapped(args) if isinstance(args, str) else (swapped(args[0]), *args[1:])
            opened.tile[place] = tile._replace(args=args)
        return np.asarray(ImageOps.exif_transpose(opened))
