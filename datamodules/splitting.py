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
    """Most of the rows, and a random `fraction` of them.

    With the `classes` of all examples, each gives the same share, and keeps one example at least.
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
        codes = classes[rows].astype(np.int16)  # NumPy sorts these in one pass
        rows, sizes = rows[np.argsort(codes, kind="stable")], np.bincount(codes)
        sizes = sizes[sizes > 0]
        first = sizes.cumsum() - sizes
        rank = np.arange(len(rows)) - np.repeat(first, sizes) + 1  # within its class
        size = np.repeat(sizes, sizes)
        turn = np.where(
            rank == size, 2, (rank - np.repeat(random.random(len(sizes)), sizes)) / size
        )
        rows = rows[np.argsort(turn, kind="stable")]  # each class is a sorted run, so this is quick
    return rows[count:], rows[:count]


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
    """`test` and `val` are the user's own. Copies stay together, and no seed moves the test set."""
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
            everywhere, tested = (np.count_nonzero(np.bincount(classes[r])) for r in (rows, held))
            if absent := everywhere - tested:
                notes.append(f"{absent} of the classes have too few examples to be in the test set")
    if val is None:
        rest, held = hold_out(rest, shares.val_fraction, shares.split_seed, "val_fraction", classes)
        val = with_copies(held)
    return {"train": with_copies(rest), "val": val, "test": test}


def in_time(count: int, test_fraction: float, val_fraction: float) -> tuple[int, int]:
    """Where validation starts, and where the test does. Both are shares of the whole."""
    if not (test_fraction > 0 and val_fraction > 0 and test_fraction + val_fraction < 1):
        raise UserError(
            "data.val_fraction and data.test_fraction must be above 0, and sum to less than 1"
        )
    return int(count * (1 - test_fraction - val_fraction)), int(count * (1 - test_fraction))
