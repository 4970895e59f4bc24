"""Image files of any size and colour mode, decoded once into one array."""

import os
import sys
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from tempfile import TemporaryFile
from time import monotonic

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


def decode(files: Sequence[Path], height: int, width: int, scratch: Path) -> np.ndarray:
    """(images, 3, height, width) bytes. `scratch` is the folder for a very large array."""
    shape = (len(files), 3, height, width)
    pixels = (
        np.empty(shape, np.uint8) if prod(shape) <= MOST_IN_MEMORY else _on_disk(shape, scratch)
    )
    shown = monotonic()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        for start in range(0, len(files), 256):
            images = pool.map(lambda file: _read(file, height, width), files[start : start + 256])
            for place, image in enumerate(images, start):
                pixels[place] = image
            if monotonic() - shown > 3:
                print(f"Reading images: {start:,} of {len(files):,}", file=sys.stderr, flush=True)
                shown = monotonic()
    return pixels


def _on_disk(shape: tuple[int, ...], folder: Path) -> np.ndarray:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=folder) as file:  # it has no name, so even a kill removes it
            if hasattr(os, "posix_fallocate"):  # a full disk is an error now, not a crash later
                os.posix_fallocate(file.fileno(), 0, prod(shape))
            return np.memmap(file, np.uint8, "w+", shape=shape)
    except OSError as error:
        raise UserError(
            f"cannot keep {prod(shape) / 2**30:.1f} GiB of images in {folder} ({error.strerror}): "
            "lower data.size, or set XDG_CACHE_HOME to a folder with room"
        ) from error


def _read(file: Path, height: int, width: int) -> np.ndarray:
    """Upright, on white where it is transparent, and stretched to the size."""
    try:
        with Image.open(file, formats=FORMATS) as opened:
            opened.draft(None, (2 * max(height, width),) * 2)  # a JPEG decodes small much faster
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16 bits a pixel: convert() would clip, not scale
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.mode == "F":
            raise ValueError("its floating-point pixels have no known range")
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise UserError(f"{file} has over {Image.MAX_IMAGE_PIXELS:,} pixels: shrink it") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or str(error).split(" file '")[0]
        raise UserError(f"cannot read the image {file} ({cause}): replace or remove it") from error
    return np.asarray(image).transpose(2, 0, 1)
