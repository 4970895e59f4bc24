"""The user's own arrays, from an .npz file."""

from typing import Any

import numpy as np
import torch

from handgrad.datamodules.base import DATA, Data
from handgrad.datamodules.splits import three_ways
from handgrad.errors import UserError
from handgrad.readers.arrays import Arrays, checked, read_arrays
from handgrad.readers.columns import Labels
from handgrad.storage.parts import Part
from handgrad.storage.preparation import arrays
from handgrad.storage.preparation.scaling import Scaler
from handgrad.storage.preparation.targets import FEW, MOST_CLASSES, Classes, Values, infer_task


@DATA.register("arrays")
def load(
    path: str, task: str = "auto", test_fraction: float = 0.2, val_fraction: float = 0.1,
    split_seed: int = 0, **options: Any,
) -> Data:  # fmt: skip
    found = read_arrays(path)
    given = checked(found, path)
    test = checked(found, path, "_test") if "x_test" in found else None
    if (y := given.y) is None or ("y_test" in found) != ("x_test" in found):
        raise UserError(
            f"{path} needs y beside x, and y_test beside any x_test; it has {', '.join(found)}"
        )
    every_step = given.x.ndim == 3 and y.shape[1:2] == given.x.shape[1:2] and y.shape[1] > 1
    every_step = every_step and not (y.ndim == 2 and arrays.is_one_hot(y))
    targets: Classes | Values | None = None
    by_class = None
    if _task(given, y, task, every_step) == "classification":
        labels = arrays.class_labels(given, y, every_step)
        by_class = None if every_step else labels.codes
        names = labels.names
        if test and test.y is not None:
            names = list({*names, *arrays.class_labels(test, test.y, every_step).names})
        targets = Classes.of(Labels(names, labels.codes), f"{path}: y")

    test_rows = np.arange(len(test.x)) if test else None
    notes: list[str] = []
    inputs = (
        given.x
        if given.lengths is None
        else (x[:n] for x, n in zip(given.x, given.lengths, strict=True))
    )
    shares = test_fraction, val_fraction, split_seed
    rows = three_ways(np.arange(len(y)), inputs, path, notes, *shares, by_class, test_rows)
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
    if test and lengths is not None and test.lengths is None:
        raise UserError(f"{path} has lengths, so x_test needs lengths_test")
    whole = preparation.part(given, labelled=True)
    targets.fit(whole.y[train])
    parts: dict[str, Part] = {name: whole.only(chosen) for name, chosen in rows.items()}
    if test:
        parts["test"] = preparation.part(test, labelled=True)
    where = " at every step" if every_step else ""
    return Data(parts, preparation, [f"y{where}: {targets.summary(task)}", *notes], **options)


def _task(given: Arrays, y: np.ndarray, asked: str, every_step: bool) -> str:
    real = arrays.real_steps(given) if every_step else None
    y = y if real is None else y[real]
    several = y.ndim > (2 if every_step and real is None else 1) and y.shape[-1] > 1
    if y.dtype.kind not in "iuf" or (several and arrays.is_one_hot(y)):
        return infer_task("classification" if asked == "auto" else asked, np.zeros(0))
    return infer_task(
        asked, y, 0 if several else FEW if y.dtype.kind == "f" else MOST_CLASSES // 10
    )
