"""The order of a table's rows in time."""

import re
from dataclasses import dataclass

import numpy as np

from handgrad.errors import UserError
from handgrad.readers.columns import Column
from handgrad.readers.dates import MONTHS, parse_dates
from handgrad.readers.table import Table, name_key

TIME_NAMES = (
    "t",
    "ds",
    "time",
    "timestamp",
    "date",
    "datetime",
    "datum",
    "step",
    "period",
    "时间",
    "日期",
)
YEAR, MONTH = ("year", "yr", "jahr", "年", "年份"), ("month", "mon", "monat", "月", "月份")
DAY, HOUR = ("day", "tag", "日"), ("hour", "hr", "时")
PERIODS = ("quarter", *MONTH, "week", *DAY, *HOUR)
COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[012])([0-3]\d)?")  # 202312, 20231231
MOST_REPEATED = 0.01  # the share of times that may repeat, as when clocks go back


@dataclass
class Timeline:
    order: np.ndarray  # the rows, earliest first
    times: np.ndarray  # in that order
    dates: bool  # whether those are seconds since 1970

    def after(self, steps: int) -> list[str]:
        """The next times, at the usual spacing."""
        gap = np.median(np.diff(self.times)) if len(self.times) > 1 else 1
        times = self.times[-1] + gap * np.arange(1, steps + 1)
        if not self.dates:
            return [f"{time:.15g}" for time in times]
        import pandas as pd

        known, dates = (pd.to_datetime(t, unit="s") for t in (self.times[-30:], times))
        if calendar := pd.DatetimeIndex(known, freq="infer").freq:  # months differ in length
            dates = pd.date_range(known[-1], periods=steps + 1, freq=calendar)[1:]
        return list(dates.astype(str))


def _named(table: Table, *names: str) -> Column | None:
    return next((c for c in table.columns if name_key(c.name) in names and c.kind != "empty"), None)


def find_time(table: Table) -> str | None:
    """The first column of dates, or else one with a name such as `year` or `time`."""
    dates = next((column for column in table.columns if column.kind == "date"), None)
    found = dates or _named(table, *TIME_NAMES) or _named(table, *YEAR) or _named(table, *PERIODS)
    return found.name if found else None


def _times(table: Table, column: Column) -> tuple[np.ndarray, bool]:
    """Each row's time, and whether those are seconds since 1970."""
    if column.kind == "date":
        return column.seconds, True
    if column.kind != "number":
        raise UserError(
            f"{column.place(0)}: {column.cells()[0]!r} is no date or number: choose another column "
            "with data.time, or set data.time=none if the first row is the earliest"
        )
    cells = column.cells()
    if all(map(COMPACT.fullmatch, cells)):
        texts = [f"{cell[:4]}-{cell[4:6]}-{cell[6:] or 1}" for cell in cells]
    elif name_key(column.name) in YEAR and (month := _named(table, *MONTH)):
        rest = [_named(table, *names) for names in (DAY, HOUR)]
        days, hours = (
            c.cells() if c else [usual] * len(cells) for c, usual in zip(rest, "10", strict=True)
        )
        months = [
            MONTHS.index(m[:3].lower()) + 1 if m[:3].lower() in MONTHS else m for m in month.cells()
        ]
        texts = list(map("{}-{:0>2}-{:0>2} {:0>2}:00".format, cells, months, days, hours))
    elif name_key(column.name) in YEAR and (quarter := _named(table, "quarter", "季度")):
        texts = [f"{year}-Q{part[-1:]}" for year, part in zip(cells, quarter.cells(), strict=True)]
    else:
        return column.numbers, False
    return parse_dates(texts, None), True


def timeline(table: Table, name: str | None, notes: list[str]) -> Timeline:
    if name is None:
        notes.append("with no time column, the file's first row counts as the earliest")
        return Timeline(rows := np.arange(len(table.lines)), rows, dates=False)
    column = table.column(name)
    times, dates = _times(table, column)
    if (missing := np.isnan(times)).any():
        raise UserError(
            f"{column.place(int(missing.argmax()))}: the time is missing, or is no date"
        )
    clocks = [
        c
        for c in table.columns
        if re.fullmatch(r"\d\d?:\d\d(:\d\d)?( [AP]M)?", c.joined[:20].partition("\0")[0])
    ]
    if dates and clocks:  # the day and the time of day have a column each
        times = times + clocks[0].time_of_day()
    rows = np.arange(len(times))[:: -1 if times[0] > times[-1] else 1]
    order = rows[np.argsort(times[rows], kind="stable")]
    if (np.diff(order) < 0).any():
        notes.append(f"sorted the rows by {column.name!r}")
    gaps = np.diff(times[order])
    if (gaps == 0).sum() > MOST_REPEATED * len(gaps):
        row = order[(gaps == 0).argmax() + 1]
        raise UserError(
            f"{column.place(row)}: {column.cells()[row]!r} repeats. A series has one row for each "
            "time: keep one series in the file, or set data.time to another column or to none"
        )
    usual = np.median(gaps) if gaps.size else 1
    if (odd := np.abs(gaps - usual) > usual / 2).any():
        line = table.lines[order[odd.argmax() + 1]]
        notes.append(
            f"{odd.sum():,} time steps are uneven, the first at line {line}; each row "
            "counts as one step"
        )
    return Timeline(order, times[order], dates)
