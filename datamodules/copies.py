"""Finds examples that have the same inputs, so that they can be kept in the same split.

An example is no test of a model that has trained on a copy of it.
"""

from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from handgrad.inputs.tables.roles import Roles

FEWEST_DIFFERENT = 30
MOST_SAMPLED = 2000
MOST_FEATURES = 500
# Repeats count as natural if they are at most this many times as common as they would be
# if the columns were independent.
BY_CHANCE = 20
# A feature with this many different values that are not whole numbers is a measurement.
MEASURED = 20


class Inputs(NamedTuple):
    """A hash of each example's inputs, and a function that gives the features of chosen rows.

    `features` is None if the examples have sentences.
    """

    hashes: np.ndarray
    features: Callable[[np.ndarray], np.ndarray] | None

    @staticmethod
    def of_columns(roles: Roles) -> "Inputs":
        columns = [column.quantities for column in roles.numbers]
        columns += [c.labels.codes.astype(float) for c in (*roles.categories, roles.text) if c]
        hashes = np.zeros(len(columns[0]), np.uint64)
        for values in columns:
            hashes ^= values.view(np.uint64)
            # A product carries each bit only upwards, so the shifts mix the high bits back down.
            hashes ^= hashes >> np.uint64(32)
            hashes *= np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(29)

        def features(rows: np.ndarray) -> np.ndarray:
            return np.stack([values[rows] for values in columns], axis=1)

        return Inputs(hashes, None if roles.text else features)

    @staticmethod
    def of_arrays(x: np.ndarray, lengths: np.ndarray | None = None) -> "Inputs":
        examples: Iterable[np.ndarray] = x
        if lengths is not None:
            examples = (steps[:length] for steps, length in zip(x, lengths, strict=True))
        digests = b"".join(blake2b(e.tobytes(), digest_size=8).digest() for e in examples)

        def features(rows: np.ndarray) -> np.ndarray:
            real = x if lengths is None else x[:, : lengths[rows].min()]
            step = max(1, real[0].size // MOST_FEATURES)
            return np.stack([real[row].ravel()[::step] for row in rows])

        return Inputs(np.frombuffer(digests, np.uint64), features)

    def originals(self, rows: np.ndarray, notes: list[str]) -> np.ndarray:
        """For each of the rows, the first row that has the same inputs, which may be itself."""
        hashes = self.hashes[rows]
        all_different = np.diff(np.sort(hashes)).all()
        if all_different:
            return rows
        _, first, places = np.unique(hashes, return_index=True, return_inverse=True)
        copies = len(rows) - len(first)
        if len(first) < max(FEWEST_DIFFERENT, len(rows) / 10) and self._are_coarse(rows):
            notes.append(
                f"the inputs have so few values that repeats are natural: {len(first):,} different "
                f"among {len(rows):,} examples, and the test has the same ones as training"
            )
            return rows
        notes.append(
            f"{copies:,} examples repeat another's inputs, and stay in the same split as it"
        )
        return rows[first[places]]

    def _are_coarse(self, rows: np.ndarray) -> bool:
        """Whether the features take so few values that examples would repeat by chance."""
        if self.features is None:
            return False
        sample = np.random.default_rng(0).permutation(rows)[:MOST_SAMPLED]
        features = self.features(sample).T[:MOST_FEATURES].astype(float)
        if any(len(np.unique(values[values % 1 > 0])) >= MEASURED for values in features):
            return False
        if_independent = np.prod([_chance_of_a_match(values) for values in features])
        return bool(_chance_of_a_match(self.hashes[sample]) <= BY_CHANCE * if_independent)


def shared_with_training(train: np.ndarray, held: np.ndarray, name: str) -> list[str]:
    """Return a note if a split that the user supplied has examples that are also in training."""
    count = np.isin(held, train).sum()
    if not count:
        return []
    shared = f"{count:,} of the {len(held):,} examples in {name} are also in training"
    return [f"{shared}, which flatters the scores"]


def _chance_of_a_match(values: np.ndarray) -> float:
    """The probability that two of the values, drawn at random, are equal."""
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return float((shares**2).sum())
