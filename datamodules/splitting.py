"""Which examples train, which validate and which test."""

from dataclasses import dataclass

import numpy as np

from handgrad.datamodules.copies import Inputs
from handgrad.errors import UserError
from handgrad.inputs.file_format import Keys

FEWEST = 10


@dataclass
class Shares(Keys):
    test_fraction: float = 0.2
    val_fraction: float = 0.1
    split_seed: int = 0


def hold_out(
    rows: np.ndarray, fraction: float, seed: int, key: str, classes: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that remain, and a random `fraction` of the rows that is held out.

    If `classes` gives every example's class, each class gives up the same share of its rows, and
    keeps at least one. `key` is the setting that an error names.
    """
    count = max(1, round(fraction * len(rows))) if 0 < fraction < 1 else 0
    if not 0 < count < len(rows) - 1:
        raise UserError(
            f"data.{key}={fraction} must leave some of the {len(rows)} examples on each "
            "side: try 0.1"
        )
    if seed < 0:
        raise UserError(f"data.split_seed cannot be negative, got {seed}")
    random = np.random.default_rng(seed)
    rows = rows[random.permutation(len(rows))]
    if classes is not None:
        rows = _interleave_classes(rows, classes, random)
    return rows[count:], rows[:count]


def _interleave_classes(
    rows: np.ndarray, classes: np.ndarray, random: np.random.Generator
) -> np.ndarray:
    """Order the rows so that any first stretch of them holds the same share of every class."""
    codes = classes[rows].astype(np.int16)  # NumPy sorts 16-bit integers in linear time
    rows = rows[np.argsort(codes, kind="stable")]
    sizes = np.bincount(codes)
    sizes = sizes[sizes > 0]
    starts = sizes.cumsum() - sizes

    # For each row: its place within its class, counted from 1, and the size of that class.
    place = np.arange(len(rows)) - np.repeat(starts, sizes) + 1
    size = np.repeat(sizes, sizes)
    # A class's rows take their turns at even intervals from 0 to 1, after a random offset.
    offset = np.repeat(random.random(len(sizes)), sizes)
    turn = (place - offset) / size
    # The last row of each class goes after all the others, so that the class keeps it.
    turn[place == size] = 2
    # Each class is already in order, which makes a stable sort quick.
    return rows[np.argsort(turn, kind="stable")]


def three_ways(
    rows: np.ndarray,
    inputs: Inputs,
    source: str,
    notes: list[str],
    shares: Shares,
    classes: np.ndarray | None = None,
    test: np.ndarray | None = None,
    val: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Divide the rows into the training, validation and test splits.

    `test` and `val` are given if the user supplied those splits. Copies of an example stay in the
    same split. The test set does not depend on any seed that the user can set.
    """
    if len(rows) < FEWEST:
        raise UserError(f"{source} has {len(rows)} examples, and training needs {FEWEST} or more")
    if test is not None and val is not None:
        return {"train": rows, "val": val, "test": test}
    first = inputs.originals(rows, notes)
    rest = rows[first == rows]
    if len(rest) < FEWEST:
        raise UserError(
            f"{source} has copies of only {len(rest)} examples, and training needs {FEWEST}"
        )

    def with_copies(chosen: np.ndarray) -> np.ndarray:
        return rows[np.isin(first, chosen, kind="table")]

    if test is None:
        rest, held = hold_out(rest, shares.test_fraction, 0, "test_fraction", classes)
        test = with_copies(held)
        if classes is not None:
            all_classes = np.count_nonzero(np.bincount(classes[rows]))
            tested_classes = np.count_nonzero(np.bincount(classes[held]))
            if absent := all_classes - tested_classes:
                notes.append(f"{absent} of the classes have too few examples to be in the test set")
    if val is None:
        rest, held = hold_out(rest, shares.val_fraction, shares.split_seed, "val_fraction", classes)
        val = with_copies(held)
    return {"train": with_copies(rest), "val": val, "test": test}


def in_time(count: int, test_fraction: float, val_fraction: float) -> tuple[int, int]:
    """For `count` steps in order of time, return the first of validation and the first of the test.

    Both fractions are shares of all the steps.
    """
    if not (test_fraction > 0 and val_fraction > 0 and test_fraction + val_fraction < 1):
        raise UserError(
            "data.val_fraction and data.test_fraction must be above 0, and sum to less than 1"
        )
    return int(count * (1 - test_fraction - val_fraction)), int(count * (1 - test_fraction))
