"""The user's own images: a folder for each class, perhaps inside train/, val/ and test/."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from handgrad.datamodules.base import DATA, Data
from handgrad.datamodules.copies import Inputs, shared_with_training
from handgrad.datamodules.splitting import Shares, three_ways
from handgrad.devices.cache import cache_folder
from handgrad.errors import UserError
from handgrad.inputs.arrays import images
from handgrad.inputs.arrays.preparation import ArrayPreparation, as_labels
from handgrad.inputs.scaling import Scaler
from handgrad.inputs.splits import Split
from handgrad.inputs.targets import Classes

LARGEST_SIZE = 1024
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")


@DATA.register("image_folder")
def load(path: str, size: int = 32, rounds_pixels: bool = False, **options: Any) -> Data:
    if not 1 <= size <= LARGEST_SIZE:
        raise UserError(f"data.size must be from 1 to {LARGEST_SIZE}, got {size}")
    root, notes = Path(path).expanduser(), list[str]()
    given = {SPLITS.get(folder.name.lower()): folder for folder in images.subfolders(root)}
    files, names, spans = list[Path](), list[str](), {}
    split = "train" in given and images.subfolders(given["train"])  # a train may be a class
    for name, folder in given.items() if split else [("train", root)]:
        if name and (name == "train" or images.subfolders(folder)):
            found, classes = images.by_class(folder, notes)
            spans[name] = np.arange(len(files), len(files) + len(found))
            files, names = files + found, names + classes
        else:
            notes.append(f"left out {folder}, which is no split with a folder for each class")
    labels = as_labels(np.array(names))
    targets = Classes.of(labels, str(root))
    y = targets.encode(labels, lambda row: str(files[row]))
    if "val" in spans and "test" not in spans:
        spans["test"] = spans.pop("val")
        notes.append(f"{given['val']} is the test set, and validation comes out of training")
    pixels = images.decode(files, size, size, cache_folder(), rounds_pixels)
    inputs, shares = Inputs.of_arrays(pixels), Shares.taken_from(options)
    test, val = spans.get("test"), spans.get("val")
    rows = three_ways(spans["train"], inputs, path, notes, shares, y.numpy(), test, val)
    for name in sorted(spans.keys() - {"train"}):
        notes += shared_with_training(
            inputs.hashes[spans["train"]], inputs.hashes[spans[name]], name
        )
    train = torch.from_numpy(np.sort(rows["train"]))
    targets.fit(y[train])
    grey = all((pixels[row] == pixels[row, :1]).all() for row in rows["train"])
    channels = 1 if grey else 3
    scaler = Scaler.fit(torch.from_numpy(pixels)[:, :channels], train)
    preparation = ArrayPreparation(
        [channels, size, size], scaler, targets, white=255, rounds_pixels=rounds_pixels
    )
    whole = preparation.pictures(pixels, files, y)
    splits: dict[str, Split] = {name: whole.only(rows[name]) for name in ("train", "val", "test")}
    kind = "grey" if grey else "colour"
    summary = f"{len(files):,} {kind} images at {size}×{size}: {targets.summary()}"
    return Data(splits, preparation, [summary, *notes], **options)
