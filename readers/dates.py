"""Dates in any usual spelling. Day and month are told apart for a whole column at once."""

import re
import unicodedata
import warnings
from collections.abc import Sequence

import numpy as np

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YEAR_LAST = re.compile(r"^(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)\b")
_NO_MONTH = re.compile(r"\d{4}\D(1[3-9]|[23]\d)")
_DATE = re.compile(
    rf"(?:{_YEAR_LAST.pattern}|\d{{4}}[./-]\d\d?[./-]\d\d?|(19|20)\d\d[/-](0\d|1[012])"
    rf"|(\d\d?[ -])?{_MONTH}\.?[ -](\d\d?,? )?\d{{2,4}})([T, ]+\d\d?:\d\d.{{0,20}})?",
    re.IGNORECASE,
)


def _plain(cell: str) -> str:
    if cell.isascii():
        return cell
    return re.sub("[年月]", "-", unicodedata.normalize("NFKC", cell).replace("日", "")).rstrip("-")


def looks_like_date(cell: str) -> bool:
    return len(cell) < 50 and bool(_DATE.fullmatch(_plain(cell)))


def date_order(cells: Sequence[str]) -> tuple[str | None, str | None]:
    """ "dmy" or "mdy" if any cell shows which, or else the first cell that could be either."""
    unclear = None
    for cell in cells:
        if match := _YEAR_LAST.match(cell):
            first, second = int(match[1]), int(match[3])
            if max(first, second) > 12 or match[2] == ".":  # nobody writes month.day.year
                return "mdy" if second > 12 else "dmy", None
            unclear = unclear or (cell if first != second else None)
    return None, unclear


def parse_dates(cells: Sequence[str], order: str | None) -> np.ndarray:
    """Seconds since 1970, in UTC where a cell names its zone, and NaN for what is not a date."""
    import pandas as pd

    def year_first(match: re.Match[str]) -> str:
        day, month = (match[3], match[1]) if order == "mdy" else (match[1], match[3])
        year = int(match[4])
        year += 0 if len(match[4]) == 4 else 1900 if year > 68 else 2000
        return f"{year}-{month:0>2}-{day:0>2}"

    def seconds(texts: Sequence[str], form: str | None) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # its remarks on guessing the format
            dates = pd.to_datetime(list(texts), format=form, errors="coerce", utc=True)
        return np.array((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(seconds=1), float)

    result = seconds(cells, "ISO8601")
    odd = (
        place
        for place in np.flatnonzero(np.isnan(result)).tolist()
        if looks_like_date(cells[place])
    )
    texts = {place: _YEAR_LAST.sub(year_first, _plain(cells[place])) for place in odd}
    for form in ("ISO8601", None, "mixed"):  # None is the first cell's; "mixed" is slow
        # pandas would swap day and month to make sense of 2024-31-01.
        left = [p for p in texts if np.isnan(result[p]) and not _NO_MONTH.match(texts[p])]
        if left:
            result[left] = seconds([texts[place] for place in left], form)
    return result
