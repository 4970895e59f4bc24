"""Which examples train, which validate and which test."""

import numpy as np

from handgrad.errors import UserError

FEWEST = 10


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
        rows = rows[np.argsort(classes[rows], kind="stable")]
        _, first, sizes = np.unique(classes[rows], return_index=True, return_counts=True)
        rank = np.arange(len(rows)) - np.repeat(first, sizes) + 1  # within its class
        size = np.repeat(sizes, sizes)
        turn = np.where(
            rank == size, 2, (rank - np.repeat(random.random(len(sizes)), sizes)) / size
        )
        rows = rows[np.argsort(turn, kind="stable")]
    return rows[count:], rows[:count]


def three_ways(
    rows: np.ndarray, source: str, test_fraction: float, val_fraction: float, split_seed: int,
    classes: np.ndarray | None = None, test: np.ndarray | None = None,
) -> dict[str, np.ndarray]:  # fmt: skip
    """No seed moves the test set. Validation comes out of the rest."""
    if len(rows) < FEWEST:
        raise UserError(f"{source} has {len(rows)} examples, and training needs {FEWEST} or more")
    if test is None:
        rows, test = hold_out(rows, test_fraction, 0, "test_fraction", classes)
    train, val = hold_out(rows, val_fraction, split_seed, "val_fraction", classes)
    return {"train": train, "val": val, "test": test}


def in_time(count: int, test_fraction: float, val_fraction: float) -> tuple[int, int]:
    """Where validation starts, and where the test does. Both are shares of the whole."""
    if not (test_fraction > 0 and val_fraction > 0 and test_fraction + val_fraction < 1):
        raise UserError(
            "data.val_fraction and data.test_fraction must be above 0, and sum to less than 1"
        )
    return int(count * (1 - test_fraction - val_fraction)), int(count * (1 - test_fraction))
