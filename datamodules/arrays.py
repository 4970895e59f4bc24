"""The user's own arrays, from an .npz file."""

from typing import Any

import numpy as np
import torch

from handgrad.datamodules.base import DATA, Data
from handgrad.datamodules.copies import Inputs, shared_with_training
from handgrad.datamodules.splitting import Shares, three_ways
from handgrad.errors import UserError
from handgrad.inputs.arrays import preparation as arrays
from handgrad.inputs.arrays.npz import Arrays, checked, read_arrays
from handgrad.inputs.labels import Labels
from handgrad.inputs.scaling import Scaler
from handgrad.inputs.splits import Split
from handgrad.inputs.targets import FEW, MOST_CLASSES, Classes, Values, infer_task


@DATA.register("arrays")
def load(path: str, task: str = "auto", **options: Any) -> Data:
    notes: list[str] = []
    found = read_arrays(path, notes)
    given, held = checked(found, path), _held_out(found, path)
    if (y := given.y) is None:
        raise UserError(f"{path} needs y beside x; it has {', '.join(found)}")
    every_step = given.x.ndim == 3 and y.shape[1:2] == given.x.shape[1:2] and y.shape[1] > 1
    every_step = every_step and not (y.ndim == 2 and arrays.is_one_hot(y))
    targets: Classes | Values | None = None
    by_class = None
    if _task(given, y, task, every_step) == "classification":
        labels = arrays.class_labels(given, y, every_step)
        by_class = None if every_step else labels.codes
        names = set(labels.names)
        for other in held.values():
            names.update(arrays.class_labels(other, np.asarray(other.y), every_step).names)
        targets = Classes.of(Labels(list(names), labels.codes), f"{path}: y")

    inputs, shares = Inputs.of_arrays(given.x, given.lengths), Shares.taken_from(options)
    test, val = (np.arange(len(held[n].x)) if n in held else None for n in ("test", "val"))
    rows = three_ways(np.arange(len(y)), inputs, path, notes, shares, by_class, test, val)
    for name, other in held.items():
        same_type = np.nan_to_num(other.x).astype(given.x.dtype)
        hashes = Inputs.of_arrays(same_type, other.lengths).hashes
        notes += shared_with_training(inputs.hashes, hashes, f"x_{name}")
    train = torch.from_numpy(rows["train"])
    lengths = None if given.lengths is None else torch.from_numpy(given.lengths)
    if targets is None:
        values = arrays.target_values(given, y, every_step)
        targets = Values(Scaler.fit(values, train, lengths if every_step else None))
    given.x = np.ascontiguousarray(given.x)
    pictures = given.x.ndim == 4 and given.x.dtype == np.uint8 and given.x.shape[1] in (1, 3)
    preparation = arrays.ArrayPreparation(
        shape=list(given.x.shape[1:]),
        scaler=Scaler.fit(torch.from_numpy(given.x), train, lengths),
        targets=targets,
        padded=lengths is not None,
        every_step=every_step,
        white=255 if pictures else None,
    )
    whole = preparation.as_split(given, labelled=True)
    targets.fit(whole.y[train])
    splits: dict[str, Split] = {name: whole.only(chosen) for name, chosen in rows.items()}
    splits |= {name: preparation.as_split(other, labelled=True) for name, other in held.items()}
    where = " at every step" if every_step else ""
    return Data(splits, preparation, [f"y{where}: {targets.summary(task)}", *notes], **options)


def _held_out(found: dict[str, np.ndarray], path: str) -> dict[str, Arrays]:
    """The validation and test examples that the file supplies."""
    held = {}
    for split in ("val", "test"):
        if any(name.endswith(split) for name in found):
            for array in ("x", "y", "lengths") if "lengths" in found else ("x", "y"):
                if f"{array}_{split}" not in found:
                    raise UserError(f"{path} needs {array}_{split}; it has {', '.join(found)}")
            held[split] = checked(found, path, f"_{split}")
    return held


def _task(given: Arrays, y: np.ndarray, asked: str, every_step: bool) -> str:
    real = arrays.real_steps(given) if every_step else None
    y = y if real is None else y[real]
    several = y.ndim > (2 if every_step and real is None else 1) and y.shape[-1] > 1
    if y.dtype.kind not in "iuf" or (several and arrays.is_one_hot(y)):
        return infer_task("classification" if asked == "auto" else asked, np.zeros(0))
    if several:
        most_classes = 0
    elif y.dtype.kind == "f":
        most_classes = FEW
    else:
        most_classes = MOST_CLASSES // 10
    return infer_task(asked, y, most_classes)
