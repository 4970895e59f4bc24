"""Tables as CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
SIGNED_NUMBER = re.compile(r"[+-][\d.]+(e[+-]?\d+)?")


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """Keep a spreadsheet from running a user's text as a formula, by starting it with a quote."""
    if not isinstance(cell, str):
        return cell
    if cell.lstrip(" ").startswith(FORMULA_STARTS) and not SIGNED_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def column_cells(values: Any) -> list[Any]:
    """A column of predictions as cells, with as many digits as its numbers' type can hold.

    Probabilities are float32, and values in the user's units are float64.
    """
    dtype = str(getattr(values, "dtype", ""))
    if dtype == "float32":
        return [f"{value:.6g}" for value in values.tolist()]
    if dtype.startswith("float"):
        return [f"{value:.10g}" for value in values.tolist()]
    return list(values)
