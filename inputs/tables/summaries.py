"""Last rows that sum up a table, as spreadsheets add them. A word alone never drops a row."""

import re
from collections.abc import Collection

import numpy as np

from handgrad.errors import UserError
from handgrad.inputs.labels import any_case
from handgrad.inputs.tables.column import Column
from handgrad.inputs.tables.table import Table

WORDS = re.compile(
    r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean|合计|合計|总计|итого):?", re.IGNORECASE
)
FEWEST_ROWS = 6  # with fewer, a row may be the sum of the others by chance


def without_summaries(table: Table, known_labels: Collection[str]) -> Table:
    while len(table.lines) > 1 and _ends_in_a_summary(table, known_labels):
        table = table.without(table.lines == table.lines[-1], "summing up the others")
    return table


def _ends_in_a_summary(table: Table, known_labels: Collection[str]) -> bool:
    filled = [column for column in table.columns if column.cell(-1)]
    if not filled:
        return False
    word = filled[0].cell(-1)
    if not WORDS.fullmatch(word):
        return all(_ends_in_its("sum", column) for column in filled)
    if filled[0].equals(word, slice(None)).sum() > 1 or any_case(word) in known_labels:
        return False
    rest = table.columns[0].lines < table.lines[-1]
    first_kind = filled[0].only(rest, table.lines[rest]).kind
    unusual_gap = any(not c.cell(-1) and not c.equals("", rest).any() for c in table.columns)
    numbers = [column for column in filled[1:] if column.kind == "number"]
    sums = any(_ends_in_its("sum", column) for column in numbers)
    means = bool(numbers) and all(_ends_in_its("mean", column) for column in numbers)
    return first_kind != "text" or unusual_gap or sums or means


def _ends_in_its(statistic: str, column: Column) -> bool:
    if column.kind != "number" or len(column.lines) < FEWEST_ROWS:
        return False
    try:
        above, last = column.numbers[:-1], column.numbers[-1]
    except UserError:  # whoever uses the column will meet the error again
        return False
    if np.count_nonzero(np.nan_to_num(above)) <= 2:
        return False
    if statistic == "sum":
        return bool(abs(np.nansum(above) - last) < 1e-4 * abs(last))
    return bool(abs(np.nanmean(above) - last) <= 0.01 * np.nanstd(above))
