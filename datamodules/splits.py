"""Which examples train, which validate and which test."""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np

from handgrad.errors import UserError

FEWEST, FEWEST_DIFFERENT = 10, 30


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


def originals(rows: np.ndarray, inputs: Iterable[np.ndarray]) -> np.ndarray:
    """For each of the rows, the first that has the same inputs.

    A model that has seen an example's copy is not tested by it. But where inputs have few possible
    values, they repeat by nature, and then each row is its own.
    """
    first: dict[bytes, int] = {}
    hashes = (blake2b(x.tobytes(), digest_size=12).digest() for x in inputs)
    found = np.fromiter(map(first.setdefault, hashes, rows.tolist()), rows.dtype, len(rows))
    return found if len(first) >= max(FEWEST_DIFFERENT, len(rows) / 10) else rows


def three_ways(
    rows: np.ndarray, inputs: Iterable[np.ndarray], source: str, notes: list[str],
    test_fraction: float, val_fraction: float, split_seed: int,
    classes: np.ndarray | None = None, test: np.ndarray | None = None,
) -> dict[str, np.ndarray]:  # fmt: skip
    """`inputs` has an array for each row. Copies stay together, and no seed moves the test set."""
    if len(rows) < FEWEST:
        raise UserError(f"{source} has {len(rows)} examples, and training needs {FEWEST} or more")
    first = originals(rows, inputs)
    rest, parts = rows[first == rows], {}
    if copies := len(rows) - len(rest):
        notes.append(
            f"{copies:,} examples repeat another's inputs, and stay in the same part as it"
        )
    if test is None:
        rest, parts["test"] = hold_out(rest, test_fraction, 0, "test_fraction", classes)
        if classes is not None and (
            absent := len(np.unique(classes[rows])) - len(np.unique(classes[parts["test"]]))
        ):
            notes.append(f"{absent} of the classes have too few examples to be in the test set")
    parts["train"], parts["val"] = hold_out(rest, val_fraction, split_seed, "val_fraction", classes)
    whole = {name: rows[np.isin(first, chosen)] for name, chosen in parts.items()}
    return {
        "train": whole["train"],
        "val": whole["val"],
        "test": whole["test"] if test is None else test,
    }


def in_time(count: int, test_fraction: float, val_fraction: float) -> tuple[int, int]:
    """Where validation starts, and where the test does. Both are shares of the whole."""
    if not (test_fraction > 0 and val_fraction > 0 and test_fraction + val_fraction < 1):
        raise UserError(
            "data.val_fraction and data.test_fraction must be above 0, and sum to less than 1"
        )
    return int(count * (1 - test_fraction - val_fraction)), int(count * (1 - test_fraction))
