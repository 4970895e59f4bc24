"""A column of labels as places in a one-hot code."""

import numpy as np

from handgrad.inputs.labels import levels_of, places_among
from handgrad.inputs.tables.column import Column


def fit_levels(column: Column, train: np.ndarray) -> list[str]:
    """The labels of the training rows. "" stands for a missing cell."""
    names, codes = column.labels
    levels = ["", *levels_of(names)]
    return sorted(levels[place] for place in np.flatnonzero(np.bincount(codes[train] + 1)))


def encode_levels(column: Column, levels: list[str], notes: list[str]) -> np.ndarray:
    """Each row's place among the levels, or −1 for a label that training did not have."""
    distinct, codes = column.texts
    gaps, if_missing = column.gaps(), levels.index("") if "" in levels else -1
    places = []
    for spelling, place in zip(distinct, places_among(levels, distinct), strict=True):
        if place is None:
            place = if_missing if spelling in gaps else -1
        places.append(place)
    found = np.array(places, np.int32)[codes]
    if (unseen := found < 0).any():
        row = int(unseen.argmax())
        notes.append(
            f"{unseen.sum():,} values of {column.name!r} were not in training, such as "
            f"{column.cell(row)!r} on line {column.lines[row]}; they count as no category"
        )
    return found
