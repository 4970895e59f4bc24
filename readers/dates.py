"""Dates in any usual spelling. Day and month are told apart for a whole column at once."""

import re
import unicodedata
import warnings
from collections.abc import Sequence

import numpy as np

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"({'|'.join(MONTHS)})[a-z]*"
_YEAR_LAST = re.compile(r"^(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)\b")
_NO_MONTH = re.compile(r"\d{4}\D(1[3-9]|[23]\d)")
_DATE = re.compile(
    rf"(?:{_YEAR_LAST.pattern}|\d{{4}}[./-]\d\d?[./-]\d\d?"
    rf"|\d\d?[ -]{_MONTH}\.?[ -]\d{{2,4}}|{_MONTH}\.? \d\d?,? \d{{4}})([T, ]+\d\d?:\d\d.{{0,20}})?",
    re.IGNORECASE,
)
_YEAR, _NUMBER = r"(?P<year>[12]\d\d\d)", r"(?P<month>0?[1-9]|1[012])"
_PERIODS = [  # months and quarters; a spreadsheet's Jan-19 is in 2019
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_YEAR}[/M-]{_NUMBER}",
        rf"{_NUMBER}[/-]{_YEAR}",
        rf"(?P<name>{_MONTH})\.?[ /'-]+(?P<year>\d{{4}}|\d\d)",
        rf"{_YEAR}[ -](?P<name>{_MONTH})",
        rf"{_YEAR}[ -]?Q(?P<quarter>[1-4])",
        rf"Q(?P<quarter>[1-4])[ /-]?{_YEAR}",
    )
]


def _whole_year(digits: str) -> int:
    return int(digits) + (0 if len(digits) == 4 else 1900 if int(digits) > 68 else 2000)


def _plain(cell: str) -> str:
    """With Western digits and marks, and a month or a quarter as its first day."""
    if not cell.isascii():
        cell = re.sub("[年月]", "-", unicodedata.normalize("NFKC", cell).replace("日", "")).rstrip(
            "-"
        )
    for pattern in _PERIODS:
        if match := pattern.fullmatch(cell):
            found = match.groupdict()
            month = int(found.get("month") or 3 * int(found.get("quarter", 1)) - 2)
            month = MONTHS.index(found["name"][:3].lower()) + 1 if "name" in found else month
            return f"{_whole_year(found['year'])}-{month:02}-01"
    return cell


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
        return f"{_whole_year(match[4])}-{month:0>2}-{day:0>2}"

    def seconds(texts: Sequence[str], form: str | None) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):  # its remarks on guessing the format
            dates = pd.to_datetime(list(texts), format=form, errors="coerce", utc=True)
        moments = dates.tz_localize(None).to_numpy("datetime64[ms]")
        return (moments - np.datetime64(0, "ms")) / np.timedelta64(1, "s")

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
