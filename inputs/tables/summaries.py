"""Rows that sum up a table, as spreadsheets add them. A word alone never drops a row."""

import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from handgrad.errors import UserError
from handgrad.inputs.labels import any_case
from handgrad.inputs.tables.column import Column
from handgrad.inputs.tables.table import Table

SUMS_AND_MEANS = r"(grand |sub)?(totals?|sum|summe|gesamt|average|avg|mean|合计|合計|总计|итого)"
OTHER_STATISTICS: dict[str, Callable[[np.ndarray], Any]] = {
    "median": np.nanmedian,
    "min": np.nanmin,
    "max": np.nanmax,
    "count": lambda values: np.count_nonzero(~np.isnan(values)),
    **dict.fromkeys(("sd", "std", "stdev", "std dev"), np.nanstd),
}
MAIN_WORD = re.compile(f"{SUMS_AND_MEANS}:?", re.IGNORECASE)
ANY_WORD = re.compile(f"({SUMS_AND_MEANS}|{'|'.join(OTHER_STATISTICS)}):?", re.IGNORECASE)
FEWEST_ROWS = 6  # with fewer, a row may be the sum of the others by chance
REASON = "summing up the others"


def without_summaries(table: Table, known_labels: Collection[str]) -> Table:
    while count := _summaries_at_the_end(table, known_labels):
        table = table.without(table.lines >= table.lines[-count], REASON)
    if _title_of(0, table, known_labels) and _sums_up(table, row=0, body=slice(1, None)):
        table = table.without(table.lines == table.lines[0], REASON)
    return table


def _summaries_at_the_end(table: Table, known_labels: Collection[str]) -> int:
    """How many last rows are summaries. A titled row below a proven summary is one too."""
    rows = len(table.lines)
    titles: dict[int, Column] = {}
    for row in range(rows - 1, 0, -1):
        if (column := _title_of(row, table, known_labels)) is None:
            break
        titles[row] = column
    if not titles:
        return 1 if rows > 1 and _ends_in_bare_sums(table) else 0
    for row in sorted(titles):
        if _is_summary(table, row, titles[row], body=slice(0, row)):
            return rows - row
    return 0


def _title_of(row: int, table: Table, known_labels: Collection[str]) -> Column | None:
    """The column in which this row has a word such as Total, and no other row has that word."""
    for column in table.columns:
        word = column.cell(row)
        is_unknown_word = ANY_WORD.fullmatch(word) and any_case(word) not in known_labels
        if is_unknown_word and column.equals(word, slice(None)).sum() == 1:
            return column
    return None


def _is_summary(table: Table, row: int, title: Column, body: slice) -> bool:
    """Its numbers bear the word out, or the row does not fit the table as a row of data."""
    if not MAIN_WORD.fullmatch(title.cell(row)):
        statistic = OTHER_STATISTICS[title.cell(row).casefold().removesuffix(":")]
        numbers = _numbers_in(table, row)
        return bool(numbers) and all(_holds(statistic, column, row, body) for column in numbers)
    if _sums_up(table, row, body):
        return True
    if title is not next(column for column in table.columns if column.cell(row)):
        return False
    in_body = table.lines <= table.lines[body][-1]
    stands_among_numbers = title.only(in_body, table.lines[in_body]).kind != "text"
    has_unusual_gap = any(
        not c.cell(row) and not c.equals("", in_body).any() for c in table.columns
    )
    return stands_among_numbers or has_unusual_gap


def _numbers_in(table: Table, row: int) -> list[Column]:
    """The columns of numbers in which this row has a number."""
    numbers = [column for column in table.columns if column.kind == "number"]
    return [c for c in numbers if c.cell(row) and not ANY_WORD.fullmatch(c.cell(row))]


def _sums_up(table: Table, row: int, body: slice) -> bool:
    numbers = _numbers_in(table, row)
    if any(_holds(np.nansum, column, row, body) for column in numbers):
        return True
    return bool(numbers) and all(_holds(np.nanmean, column, row, body) for column in numbers)


def _ends_in_bare_sums(table: Table) -> bool:
    filled = [column for column in table.columns if column.cell(-1)]
    return bool(filled) and all(_holds(np.nansum, column, -1, slice(0, -1)) for column in filled)


def _holds(statistic: Callable[[np.ndarray], Any], column: Column, row: int, body: slice) -> bool:
    """Whether the column's cell in this row is that statistic of its cells in the body."""
    if column.kind != "number" or len(column.lines) < FEWEST_ROWS:
        return False
    try:
        others, value = column.numbers[body], column.numbers[row]
    except UserError:  # whoever uses the column will meet the error again
        return False
    if np.count_nonzero(np.nan_to_num(others)) <= 2:
        return False
    if statistic is np.nansum:
        return bool(abs(np.nansum(others) - value) < 1e-4 * abs(value))
    return bool(abs(statistic(others) - value) <= 0.01 * np.nanstd(others))
