"""The order of a table's rows in time. Rows are never shuffled on a guess."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from handgrad.errors import UserError
from handgrad.inputs.tables import dates
from handgrad.inputs.tables.column import Column
from handgrad.inputs.tables.header import name_key
from handgrad.inputs.tables.roles import natural_order
from handgrad.inputs.tables.table import Table

TIME = ("ds", "time", "timestamp", "date", "datetime", "datum", "step", "period", "时间", "日期")
YEAR, MONTH = ("year", "yr", "jahr", "年", "年份"), ("month", "mon", "monat", "月", "月份")
QUARTER, DAY, HOUR = ("quarter", "季度"), ("day", "tag", "日"), ("hour", "hr", "时")
COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[012])([0-3]\d)?")  # 202312, 20231231
PERIOD = re.compile(r"\d+[-/ ]?[A-Z]?\d+")  # 1-12, 2024-W07
CLOCK = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[AP]M)?")
MOST_REPEATED = 0.01  # the share of times that may repeat, as when clocks go back
FILE_ORDER = "set data.time=none if the first row is the earliest"


@dataclass
class Timeline:
    """A table's rows, series after series, and each series from its earliest row."""

    order: np.ndarray  # the rows
    times: np.ndarray  # in that order
    are_dates: bool  # whether the times are seconds since 1970
    spans: dict[str, slice]  # where each series lies in that order, by its name


@dataclass
class Grouping:
    """Which series each row belongs to."""

    names: list[str]
    codes: np.ndarray

    @staticmethod
    def of(table: Table, column: Column | None) -> "Grouping":
        if column is None:
            return Grouping([""], np.zeros(len(table.lines), int))
        column.missing = {""}  # NA may be a region
        names, codes = column.labels
        if (codes < 0).any():
            column.refuse(codes < 0, "names no series: fill it in")
        by_name = np.argsort(names)
        return Grouping([names[place] for place in by_name], np.argsort(by_name)[codes])


def find_time(
    table: Table, word: str | None, barred: Collection[Column], series: np.ndarray
) -> list[Column]:
    """The time column, and any that complete it. `word` is data.time, and `barred` cannot be it."""
    if word == "none":
        return []
    free = [c for c in table.columns if c not in barred and c.kind != "empty"]
    if word:
        return _completed(table.find(word), free, series)
    of_dates = [column for column in free if column.kind == "date"]
    named = [column for column in free if name_key(column.name) in TIME]
    named += [
        c for names in (YEAR, QUARTER, MONTH, ("week",), DAY, HOUR) for c in _named(free, names)
    ]
    candidates = [_completed(column, free, series) for column in of_dates or named]
    for columns in candidates:
        if columns[0].kind != "text" and _is_in_order(columns, series):
            return columns
        if columns[0].kind == "text" and _counts_upwards(columns[0], series):
            return []
    if len(of_dates) == 1 or (candidates and not of_dates and _are_dates(candidates[0])):
        return candidates[0]
    if candidates:
        names = " or ".join(repr(columns[0].name) for columns in candidates[:5])
        raise UserError(
            f"{table.source}: the rows are not in the order of {names}, or it holds no dates: "
            f"{FILE_ORDER}, or set data.time to the column to sort by"
        )
    for column in free:  # dates such as 20231231, under any name or none
        is_compact = COMPACT.fullmatch(column.cell(0)) and _are_dates([column])
        if is_compact and _is_in_order([column], series):
            return [column]
    for column in _named(free, ("t",)):  # it may as well be a temperature
        steps = dates.steps_within(column.numbers, series) if column.kind == "number" else None
        if steps is not None and (steps > 0).all():
            return [column]
        if steps is not None and (steps < 0).all():
            raise UserError(
                f"{table.source}: {column.name!r} falls: set data.time to it, or to none"
            )
    return []


def _counts_upwards(column: Column, series: np.ndarray) -> bool:
    """Periods such as 1-12 and 2-01 are no dates, but they can confirm the file's order."""
    distinct, codes = column.texts
    if not all(map(PERIOD.fullmatch, distinct)):
        return False
    ranks = np.argsort(sorted(range(len(distinct)), key=lambda k: natural_order(distinct[k])))
    return bool((dates.steps_within(ranks[codes].astype(float), series) > 0).all())


def _named(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    """The first column with one of these names, if there is one."""
    return [column for column in columns if name_key(column.name) in names][:1]


def _completed(column: Column, free: list[Column], series: np.ndarray) -> list[Column]:
    """A year may have its month in another column, and a day its hour."""
    if column.kind == "number" and name_key(column.name) in YEAR:
        if month := _named(free, MONTH):
            day = _named(free, DAY)
            hour = _named(free, HOUR) if day else []
            return [column, *month, *day, *hour]
        return [column, *_named(free, QUARTER)]
    if not _are_dates([column]):
        return [column]
    days = _times([column], series)
    if (days % dates.DAY > 0).any() or not _repeats(days, series).any():
        return [column]
    clocks = [c for c in free if c.kind == "text" and all(map(CLOCK.fullmatch, c.texts.distinct))]
    for clock in clocks + [hour for hour in _named(free, HOUR) if hour.kind == "number"]:
        is_named_so = name_key(clock.name) in (*TIME, *HOUR, "clock")
        if is_named_so or _is_in_order([column, clock], series):  # or it may be a duration
            return [column, clock]
    return [column]


def _are_dates(columns: Sequence[Column]) -> bool:
    first = columns[0]
    compact = first.kind == "number" and all(map(COMPACT.fullmatch, first.texts.distinct))
    return first.kind == "date" or compact or len(columns) > 1


def _is_in_order(columns: Sequence[Column], series: np.ndarray) -> bool:
    return dates.is_in_order(dates.steps_within(_times(columns, series), series))


def _times(columns: Sequence[Column], series: np.ndarray) -> np.ndarray:
    """Each row's time: a plain number, or seconds since 1970."""
    first, *others = columns
    if first.kind == "date":
        times = first.times(series, must_be_in_order=True)
    elif first.kind != "number":
        first.refuse(np.ones(1), "is no date or number, so it cannot be the time")
    elif _are_dates([first]):
        distinct, codes = first.texts
        days = [dates.Day(int(cell[:4]), int(cell[4:6]), int(cell[6:] or 1)) for cell in distinct]
        times = dates.day_seconds(days, None)[codes]
    elif others:
        return _from_parts(first, others)
    else:
        return first.numbers
    for clock in others:
        if clock.kind == "number":
            times = times + 3600 * clock.numbers
        else:
            times = times + dates.clock_seconds(clock.texts.distinct)[clock.texts.codes]
    return times


def _from_parts(year: Column, others: Sequence[Column]) -> np.ndarray:
    """`others` are a quarter, or a month and perhaps a day and an hour."""
    period, *smaller = others
    distinct, codes = period.texts
    if name_key(period.name) in QUARTER:
        months = [{"1": 1, "2": 4, "3": 7, "4": 10}.get(cell[-1:], 0) for cell in distinct]
    else:
        names = {name: number for number, name in enumerate(dates.MONTHS, start=1)}
        months = [int(c) if c.isdecimal() else names.get(c[:3].lower(), 0) for c in distinct]
    day = smaller[0].numbers if smaller else np.ones(len(codes))
    parts = np.nan_to_num([year.numbers, np.array(months)[codes], day]).astype(int)
    calendar, rows = np.unique(parts.T, axis=0, return_inverse=True)
    days = [dates.Day(*numbers) for numbers in calendar.tolist()]
    hours = smaller[1].numbers if len(smaller) > 1 else 0
    return dates.day_seconds(days, dates.century_start(days))[rows.ravel()] + 3600 * hours


def _repeats(times: np.ndarray, series: np.ndarray) -> np.ndarray:
    """For each row, whether an earlier row of its series has the same time."""
    order = np.lexsort((times, series))
    repeats = np.zeros(len(times), bool)
    repeats[order[1:]] = (np.diff(times[order]) == 0) & (np.diff(series[order]) == 0)
    return repeats


def timeline(
    table: Table, time: Sequence[Column], grouping: Grouping, notes: list[str], in_training: bool
) -> Timeline:
    series, rows = grouping.codes, np.arange(len(table.lines))
    times = _times(time, series) if time else rows.astype(float)
    if np.isnan(times).any():
        time[0].refuse(
            np.isnan(times), f"is missing its time, or is no date: correct it, or {FILE_ORDER}"
        )
    if (repeats := _repeats(times, series)).sum() > MOST_REPEATED * (len(rows) - 1):
        fix = _advice_on_repeats(table, times, series) if in_training else "remove the other rows"
        time[0].refuse(repeats, f"repeats, and a series has one row for each time: {fix}")
    steps = dates.steps_within(times, series)
    if (steps < 0).sum() > (steps > 0).sum():  # newest first, also among equal times
        rows = rows[::-1]
    if (steps < 0).any():
        notes.append(f"sorted the rows by {time[0].name!r}")
    order = rows[np.lexsort((times[rows], series[rows]))]
    edges = np.searchsorted(series[order], np.arange(len(grouping.names) + 1)).tolist()
    spans = {name: slice(edges[k], edges[k + 1]) for k, name in enumerate(grouping.names)}
    within = np.flatnonzero(np.diff(series[order]) == 0)
    gaps = np.diff(times[order])[within]
    if time and gaps.size and (odd := np.abs(gaps - np.median(gaps)) > np.median(gaps) / 2).any():
        line = table.lines[order[within[odd.argmax()] + 1]]
        notes.append(
            f"{odd.sum():,} time steps are uneven, the first at line {line}; each row counts as "
            "one step"
        )
    return Timeline(order, times[order], bool(time) and _are_dates(time), spans)


def _advice_on_repeats(table: Table, times: np.ndarray, series: np.ndarray) -> str:
    for column in table.columns:
        distinct, codes = column.texts
        few = column.kind != "date" and 1 < len(distinct) <= len(times) // 5
        if few and not _repeats(times, series * len(distinct) + codes).any():
            if series.any():
                return f"join data.group and {column.name!r} into one column that names each series"
            return f"if the file holds several series, set data.group={column.name}"
    return f"set data.group to a column that names each series, or {FILE_ORDER}"


def next_times(times: np.ndarray, are_dates: bool, steps: int) -> list[str]:
    """Those that follow, at the usual spacing."""
    gap = np.median(np.diff(times)) if len(times) > 1 else 1
    following = times[-1] + gap * np.arange(1, steps + 1)
    if not are_dates:
        return [f"{time:.15g}" for time in following]
    import pandas as pd

    known, days = (pd.to_datetime(t, unit="s") for t in (times[-30:], following))
    if calendar := pd.DatetimeIndex(known, freq="infer").freq:  # months differ in length
        days = pd.date_range(known[-1], periods=steps + 1, freq=calendar)[1:]
    return list(days.astype(str))
