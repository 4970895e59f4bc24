"""The order of a table's rows in time."""

import re
from dataclasses import dataclass

import numpy as np

from handgrad.errors import UserError
from handgrad.readers.table import Table, name_key

TIME_NAMES = re.compile(r"t|ds|time(stamp)?|date(time)?|datum|step|period|时间|日期")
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


def find_time(table: Table) -> str | None:
    """The first column of dates, or else of numbers under a name such as `time`."""
    dates = [column for column in table.columns if column.kind == "date"]
    named = [c for c in table.columns if TIME_NAMES.fullmatch(name_key(c.name))]
    years = [c for c in table.columns if name_key(c.name) == "year" and c.kind == "number"]
    years = [c for c in years if len(np.unique(c.numbers)) == len(c.numbers)]
    found = dates + [column for column in named if column.kind == "number"] + years
    return found[0].name if found else None


def timeline(table: Table, name: str | None, notes: list[str]) -> Timeline:
    if name is None:
        notes.append("there is no time column, so the file's first row counts as the earliest")
        return Timeline(rows := np.arange(len(table.lines)), rows, dates=False)
    column = table.column(name)
    dates = column.kind != "number"
    times = column.seconds if dates else column.numbers
    if (missing := np.isnan(times)).any():
        raise UserError(f"{column.place(int(missing.argmax()))}: the time is missing")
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
            "time: keep one series in the file, or choose the column with data.time"
        )
    usual = np.median(gaps) if gaps.size else 1
    if (odd := np.abs(gaps - usual) > usual / 2).any():
        line = table.lines[order[odd.argmax() + 1]]
        notes.append(
            f"{odd.sum():,} time steps are uneven, the first at line {line}; each row "
            "counts as one step"
        )
    return Timeline(order, times[order], dates)
