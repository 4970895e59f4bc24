"""Dates in any usual spelling. How to read `01/02/03` is decided for a whole column at once."""

import re
import unicodedata
import warnings
from collections.abc import Sequence
from datetime import date
from math import nan
from typing import NamedTuple

import numpy as np

DAY = 86_400  # seconds
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
LATEST_SHORT_YEAR = 2040  # a column that ends in 41 to 99 ends in the 1900s

_NAME = rf"(?P<name>{'|'.join(MONTHS)})[a-z]*\.?"
_YEAR, _ANY_YEAR = r"(?P<year>[12]\d\d\d)", r"(?P<year>\d{4}|\d\d)"
_MONTH, _DAY = r"(?P<month>0?[1-9]|1[012])", r"(?P<day>\d\d?)"
_THREE_NUMBERS = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)")  # the order is left open
_SPELLINGS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?P<year>\d{{4}})[./-](?P<month>\d\d?)[./-]{_DAY}",
        rf"{_DAY}[ -]{_NAME}[ -]{_ANY_YEAR}",
        rf"{_NAME} {_DAY},? {_YEAR}",
        rf"{_YEAR}[/M-]{_MONTH}",
        rf"{_MONTH}[/-]{_YEAR}",
        rf"{_NAME}[ /'-]+{_ANY_YEAR}",  # a spreadsheet's Jan-19 is in 2019
        rf"{_YEAR}[ -]{_NAME}",
        rf"{_YEAR}[ -]?Q(?P<quarter>[1-4])",
        rf"Q(?P<quarter>[1-4])[ /-]?{_YEAR}",
    )
]
_CLOCK_STARTS = re.compile(r"[T, ]+(?=\d\d?:\d\d)")


class Day(NamedTuple):
    year: int  # as written, so perhaps with two digits
    month: int
    day: int


def split_clock(cell: str) -> tuple[str, str]:
    """The day, and the time of day if there is one."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("日", "")
        cell = re.sub("[年月]", "-", cell).rstrip("-")
    day, *clock = _CLOCK_STARTS.split(cell, maxsplit=1)
    return day, clock[0] if clock else ""


def looks_like_date(cell: str) -> bool:
    return len(cell) < 60 and read_day(split_clock(cell)[0], "dmy") is not None


def read_day(text: str, order: str) -> Day | None:
    if match := _THREE_NUMBERS.fullmatch(text):
        numbers = dict(zip(order, map(int, match.group(1, 3, 4)), strict=True))
        return Day(numbers["y"], numbers["m"], numbers["d"])
    for spelling in _SPELLINGS:
        if match := spelling.fullmatch(text):
            found = match.groupdict()
            if "name" in found:
                month = MONTHS.index(found["name"].lower()) + 1
            elif "quarter" in found:
                month = 3 * int(found["quarter"]) - 2
            else:
                month = int(found["month"])
            return Day(int(found["year"]), month, int(found.get("day", 1)))
    return None


def has_an_order(texts: Sequence[str]) -> bool:
    return any(map(_THREE_NUMBERS.fullmatch, texts))


def century_start(days: Sequence[Day | None]) -> int | None:
    """The first of the hundred years that keep two-digit years closest together."""
    years = np.unique([day.year for day in days if day and day.year < 100])
    if not years.size:
        return None
    gaps = np.diff(years, append=years[0] + 100)
    latest = 2000 + int(years[gaps.argmax()])
    if latest > LATEST_SHORT_YEAR:
        latest -= 100
    return latest + int(gaps.max()) // 2 - 99


def day_seconds(days: Sequence[Day | None], first_year: int | None) -> np.ndarray:
    """Since 1970, and NaN for what is no day of the calendar."""

    def seconds(day: Day) -> float:
        year = day.year
        if year < 100 and first_year:
            year = first_year + (year - first_year) % 100
        try:
            return (date(year, day.month, day.day) - date(1970, 1, 1)).days * DAY
        except ValueError:
            return nan

    return np.array([seconds(day) if day else nan for day in days], float)


def clock_seconds(clocks: Sequence[str]) -> np.ndarray:
    """Since midnight, in UTC where a cell names its zone."""
    texts = np.array([f"1970-01-01 {clock or '00:00'}" for clock in clocks], object)
    seconds = standard_seconds(texts.tolist())
    odd = np.isnan(seconds)
    seconds[odd] = standard_seconds(texts[odd].tolist(), "mixed")  # slow, so only for the rest
    return seconds


def standard_seconds(texts: Sequence[str], form: str = "ISO8601") -> np.ndarray:
    import pandas as pd

    with warnings.catch_warnings(action="ignore"):  # its remarks on zones that it does not know
        dates = pd.to_datetime(list(texts), format=form, errors="coerce", utc=True)
    moments = dates.tz_localize(None).to_numpy("datetime64[ms]")
    return (moments - np.datetime64(0, "ms")) / np.timedelta64(1, "s")


def steps_within(values: np.ndarray, series: np.ndarray | None) -> np.ndarray:
    """From each value to the next one of the same series."""
    series = np.zeros(len(values), int) if series is None else series
    rows = np.argsort(series, kind="stable")
    rows = rows[~np.isnan(values[rows])]
    return np.diff(values[rows])[np.diff(series[rows]) == 0]


def is_in_order(steps: np.ndarray) -> bool:
    """Oldest first, or newest first."""
    return bool((steps >= 0).all() or (steps <= 0).all())


def plausible_orders(
    readings: dict[str, np.ndarray], series: np.ndarray | None, must_be_in_order: bool
) -> list[str]:
    """Of the orders that give real dates, those that the file gives no reason to doubt."""
    steps = {order: steps_within(seconds, series) for order, seconds in readings.items()}
    in_order = [order for order in readings if is_in_order(steps[order])]
    if len(in_order) > 1:  # the first of each month is also in order as twelve days of January
        return [order for order in in_order if _is_even(steps[order])] or in_order
    if in_order and len(steps[in_order[0]]) >= 5:
        return in_order
    if must_be_in_order or "ymd" not in readings:
        return list(readings)
    # Days that are taken for years spread the dates over three decades.
    spans = {order: np.nanmax(seconds) - np.nanmin(seconds) for order, seconds in readings.items()}
    return [order for order in readings if order != "ymd" or spans[order] < 3 * min(spans.values())]


def _is_even(steps: np.ndarray) -> bool:
    sizes = np.abs(steps[steps != 0])
    return bool(len(sizes) >= 12 and sizes.max() <= 5 * sizes.min())  # a long weekend is four days
