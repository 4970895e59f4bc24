"""Signs that a table which is read as one series holds several, though no time repeats."""

from collections.abc import Collection

import numpy as np

from handgrad.errors import UserError
from handgrad.inputs.series.timeline import Timeline
from handgrad.inputs.tables.column import Column, Texts
from handgrad.inputs.tables.table import Table

FEWEST_ROWS = 10  # in each series, on average
MOST_SERIES = 1000
MOST_COLUMNS = 30  # that are searched, from the left


def refuse_several_series(
    table: Table, times: Timeline, clock: Column | None, barred: Collection[Column]
) -> None:
    columns = [column for column in table.columns[:MOST_COLUMNS] if column not in barred]
    for column in columns:
        codes = None if column is clock else _as_labels(column)
        if codes is None:
            continue
        if clock and _take_turns(codes[times.order], times.times):
            sign, as_one = "its values take turns at almost the same times", clock.name
        elif not clock and (counter := _restarting_counter(codes, column.kind == "text", columns)):
            sign, as_one = f"{counter.name!r} starts again with each of its values", "none"
        else:
            continue
        raise UserError(
            f"{table.source}: {column.name!r} may name several series, as {sign}: set "
            f"data.group={column.name}, or data.time={as_one} if the file is one series"
        )


def _as_labels(column: Column) -> np.ndarray | None:
    """A number for each row's value, if the column has few enough values to name series."""
    values = column.content.codes if isinstance(column.content, Texts) else column.content
    if len(np.unique(values[:10_000])) > len(values[:10_000]) // 2:  # this is quick to see
        return None
    distinct, codes = np.unique(values, return_inverse=True)
    return codes if 1 < len(distinct) <= min(len(codes) // FEWEST_ROWS, MOST_SERIES) else None


def _take_turns(codes: np.ndarray, times: np.ndarray) -> bool:
    """The rows come in bursts with one row for each label, as when sensors are read in turn."""
    labels = np.unique(codes)
    if np.mean(np.diff(codes) != 0) < 0.9:
        return False
    period = np.median(np.concatenate([np.diff(times[codes == label]) for label in labels]))
    even_step = period / len(labels)
    return bool(np.mean(np.diff(times) < even_step / 4) > 0.4)


def _restarting_counter(codes: np.ndarray, is_text: bool, columns: list[Column]) -> Column | None:
    """A column that counts up by one within each block of equal names, from the same start."""
    is_start = np.append(True, np.diff(codes) != 0)
    lengths = np.diff(np.flatnonzero(is_start))
    if is_start.sum() != codes.max() + 1:
        return None
    if not is_text and len(set(lengths[1:])) == 1:
        return None  # numbered blocks of one length are days or weeks of a single series
    for column in columns:
        counts = column.content
        if not isinstance(counts, np.ndarray) or counts[0] not in (0, 1):
            continue
        steps_within_blocks = np.diff(counts)[~is_start[1:]]
        if (counts[is_start] == counts[0]).all() and (steps_within_blocks == 1).all():
            return column
    return None
