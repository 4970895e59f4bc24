"""Finds a column that all but gives the target away, such as the price with tax for the price."""

import numpy as np

from handgrad.inputs.tables.roles import Roles

FEWEST_ROWS, MOST_ROWS, MOST_CELLS = 40, 4000, 10**6
# The share of the target's changes from row to row that is left once a giveaway sorts the rows.
LEFT_OF_CLASSES, LEFT_OF_VALUES = 0.01, 0.03


def giveaways(roles: Roles, y: np.ndarray, train: np.ndarray) -> list[str]:
    """A note for each such column. Sorted by it, a row has almost the target of its neighbours."""
    columns = roles.numbers + roles.categories
    count = min(MOST_ROWS, max(FEWEST_ROWS, MOST_CELLS // max(len(columns), 1)))
    if len(train) < FEWEST_ROWS or not columns:
        return []
    rows = np.random.default_rng(0).choice(train, min(count, len(train)), replace=False)
    x = [column.quantities[rows] for column in roles.numbers]
    x += [column.labels.codes[rows] for column in roles.categories]
    target = y[rows].ravel()
    in_order = target[np.argsort(np.stack(x), axis=1, kind="stable")]  # (columns, rows)
    steps, by_chance = np.diff(in_order, axis=1), np.diff(target)
    if y.dtype.kind == "f":  # the target must climb through its range in any case
        left = np.abs(steps).sum(axis=1) - np.ptp(target)
        allowed = LEFT_OF_VALUES * np.abs(by_chance).sum()
    else:  # and each class must start somewhere
        left = np.count_nonzero(steps, axis=1) - (len(np.unique(target)) - 1)
        allowed = LEFT_OF_CLASSES * np.count_nonzero(by_chance)
    return [
        f"{columns[place].name!r} alone all but gives the target: if it is not known when you "
        "predict, add it to data.ignore"
        for place in np.flatnonzero(left < allowed)[:5]
    ]
