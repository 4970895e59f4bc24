"""One column of a table, read as numbers, dates, labels or sentences."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from math import isnan, nan
from typing import NamedTuple, NoReturn

import numpy as np

from handgrad.errors import UserError
from handgrad.inputs.file_format import CHOICES, FileFormat
from handgrad.inputs.labels import GAPS, Labels, any_case, merged
from handgrad.inputs.tables import dates
from handgrad.inputs.tables.layout import Notation
from handgrad.inputs.tables.numbers import (
    decimal_mark,
    is_gap,
    looks_like_number,
    parse_number,
    parse_plain_numbers,
)

SAMPLE = 2000  # the cells, spread over the column, that show its kind
LARGEST = 1e30


class Texts(NamedTuple):
    """A column's cells, without keeping a string for each row."""

    distinct: list[str]
    codes: np.ndarray  # each row's place among them

    @staticmethod
    def of(cells: Iterable[str]) -> "Texts":
        places: dict[str, int] = {}
        codes = [places.setdefault(cell, len(places)) for cell in cells]
        return Texts(list(places), np.array(codes, np.intp))


@dataclass(eq=False)
class Column:
    name: str
    content: Texts | np.ndarray  # the parser has already read a column of plain numbers
    source: str
    lines: np.ndarray
    asked: FileFormat
    notation: Notation  # what applies where the cells do not show it; afterwards, what was used
    advice: str = ""  # what else the user can do about a cell that is not a number
    case: str = "auto"  # data.case
    missing: set[str] | None = None  # the labels that mean no label, if not the usual ones

    def place(self, row: int) -> str:
        return f"{self.source}, line {self.lines[row]}, column {self.name!r}"

    def only(self, rows: np.ndarray, lines: np.ndarray) -> "Column":
        if not isinstance(self.content, Texts):
            return replace(self, content=self.content[rows], lines=lines)
        used, codes = np.unique(self.content.codes[rows], return_inverse=True)
        distinct = [self.content.distinct[code] for code in used.tolist()]
        return replace(self, content=Texts(distinct, codes), lines=lines)

    @cached_property
    def texts(self) -> Texts:
        if isinstance(self.content, Texts):
            return self.content
        values, codes = np.unique(self.content, return_inverse=True)
        return Texts([_as_text(value) for value in values.tolist()], codes)

    def cell(self, row: int) -> str:
        if isinstance(self.content, Texts):
            return self.content.distinct[self.content.codes[row]]
        return _as_text(self.content[row])

    def cells(self) -> list[str]:
        return [self.texts.distinct[code] for code in self.texts.codes.tolist()]

    def equals(self, text: str, rows: np.ndarray | slice) -> np.ndarray:
        """For each of the rows, whether its cell is this text."""
        if not isinstance(self.content, Texts):
            number = parse_number(text, "point")
            values = self.content[rows]
            if text == "":
                return np.isnan(values)
            return values == (nan if number is None else number)
        distinct, codes = self.content
        return codes[rows] == (distinct.index(text) if text in distinct else -1)

    @cached_property
    def _sample(self) -> Counter[str]:
        distinct, codes = self.texts
        filled = codes[~self.equals("", slice(None))]
        for step in (max(1, len(filled) // SAMPLE), 1):
            counts = Counter(filled[::step].tolist())
            found = {distinct[code]: n for code, n in counts.items() if not is_gap(distinct[code])}
            if found:
                return Counter(found)
        return Counter()

    @cached_property
    def kind(self) -> str:
        """`number`, `date`, `text` or `empty`.

        A few odd cells leave a column of numbers one, so that reading it names them.
        """
        if not isinstance(self.content, Texts):
            return "empty" if isnan(self.content[0]) and np.isnan(self.content).all() else "number"
        sample = self._sample
        if not sample:
            return "empty"
        if 2 * sum(n for cell, n in sample.items() if dates.looks_like_date(cell)) > sample.total():
            return "date"
        numbers = set(filter(looks_like_number, sample))
        tickets = [cell for cell in sample.keys() - numbers if re.search(r"[A-Z].*\d", cell)]
        padded = any(cell[0] == "0" and len(cell) > 2 and cell.isdecimal() for cell in sample)
        postcodes = padded and all(map(str.isalnum, sample))
        if postcodes or len(tickets) > max(10, len(sample) / 10):  # such as 3101 and PC 17599
            return "text"
        rows_with_numbers = sum(sample[cell] for cell in numbers)
        mostly = 2 * len(numbers) > len(sample) or 2 * rows_with_numbers > sample.total()
        exact = any(
            parse_number(n, mark) is not None for n in numbers for mark in CHOICES["decimal"]
        )
        return "number" if mostly and (exact or len(sample) > 10) else "text"  # 1st, 2nd, 3rd

    @cached_property
    def numbers(self) -> np.ndarray:
        """float64, with NaN for a missing cell."""
        values = self._parsed_numbers() if isinstance(self.content, Texts) else self.content
        if np.fmax.reduce(values) > LARGEST or np.fmin.reduce(values) < -LARGEST:
            fault = f"is beyond ±{LARGEST:g}: correct it, or leave the cell empty"
            self.refuse(np.abs(values) > LARGEST, fault)
        return values

    def _refuse_unclear_marks(self) -> None:
        """`1,234` is 1.234 in one country and 1234 in another."""
        distinct, codes = self.texts
        for code, cell in enumerate(distinct):
            as_point, as_comma = parse_number(cell, "point"), parse_number(cell, "comma")
            if as_point and as_comma and as_point != as_comma and not is_gap(cell):
                fix = "set data.decimal to point or comma"
                self.refuse(codes == code, f"may have a decimal or thousands mark: {fix}")

    def _parsed_numbers(self) -> np.ndarray:
        distinct, codes = self.texts
        mark = self.asked.decimal or decimal_mark(self._sample.elements()) or self.notation.decimal
        self.notation = replace(self.notation, decimal=mark)
        if mark is None:
            self._refuse_unclear_marks()
        values = parse_plain_numbers(distinct, mark or "point")
        if values is None:
            parsed = [parse_number(cell, mark or "point") for cell in distinct]
            if None in parsed:
                self.refuse(
                    codes == parsed.index(None), f"is not a number: correct it{self.advice}"
                )
            values = np.array(parsed, np.float64)
        return values[codes]

    @cached_property
    def seconds(self) -> np.ndarray:
        """Dates as seconds since 1970, with NaN for a missing cell."""
        return self.times(series=None, must_be_in_order=False)

    def times(self, series: np.ndarray | None, must_be_in_order: bool) -> np.ndarray:
        """The same. `series` says which series each row belongs to."""
        distinct, codes = self.texts
        values = dates.standard_seconds(distinct)
        odd = [code for code in np.flatnonzero(np.isnan(values)) if not is_gap(distinct[code])]
        if odd:
            pieces = [dates.split_clock(cell) for cell in distinct]
            days, clocks = (Texts.of(piece) for piece in zip(*pieces, strict=True))
            by_row = Texts(days.distinct, days.codes[codes])
            whole = self._days(by_row, series, must_be_in_order)[days.codes]
            whole = whole + dates.clock_seconds(clocks.distinct)[clocks.codes]
            values[odd] = whole[odd]
        for code in odd:
            if np.isnan(values[code]):
                self.refuse(codes == code, "is not a date like the others: correct it")
        return values[codes]

    def _days(self, days: Texts, series: np.ndarray | None, must_be_in_order: bool) -> np.ndarray:
        """Seconds for each distinct day, in the one order of day, month and year that fits."""
        orders = [self.asked.date_order] if self.asked.date_order else CHOICES["date_order"]
        readings, first_years = {}, {}
        for order in orders:
            read = [dates.read_day(text, order) for text in days.distinct]
            first_year = self.asked.first_year or self.notation.first_year
            first_years[order] = first_year or dates.century_start(read)
            readings[order] = dates.day_seconds(read, first_years[order])
        fewest_faults = min(np.isnan(seconds).sum() for seconds in readings.values())
        fitting = [order for order in readings if np.isnan(readings[order]).sum() == fewest_faults]
        if "dmy" in fitting and any("." in text for text in days.distinct):
            fitting = [order for order in fitting if order != "mdy"]  # nobody writes 12.31.2024
        if self.notation.date_order in fitting:
            fitting = [str(self.notation.date_order)]
        by_row = {order: readings[order][days.codes] for order in fitting}
        first, *others = dates.plausible_orders(by_row, series, must_be_in_order)
        for other in others:
            if (differs := np.abs(by_row[first] - by_row[other]) > 0).any():
                fix = f"set data.date_order to {' or '.join([first, *others])}"
                self.refuse(differs, f"can be read as more than one date: {fix}")
        shown = first if dates.has_an_order(days.distinct) and not others else None
        self.notation = replace(self.notation, date_order=shown, first_year=first_years[first])
        return readings[first]

    @property
    def quantities(self) -> np.ndarray:
        """Its numbers or, for a column of dates, its seconds."""
        return self.seconds if self.kind == "date" else self.numbers

    def gaps(self) -> set[str]:
        """Its spellings that usually mean a missing value."""
        if self.kind == "number":
            return set(filter(is_gap, self.texts.distinct))
        return set(GAPS.intersection(self.texts.distinct))

    def has_codes_like_na(self) -> bool:
        """Whether its other labels are in capitals too, such as EU and APAC."""
        others = set(self.texts.distinct) - GAPS
        return all(len(label) > 1 and label.isupper() for label in others)

    @cached_property
    def labels(self) -> Labels:
        gaps = self.gaps() if self.missing is None else self.missing
        if self.missing is None and "" in gaps and self.has_codes_like_na():
            gaps.discard("NA")  # this column has its own way to leave a cell out
        return merged(*self.texts, gaps, self.case)

    def label_remarks(self) -> list[str]:
        """Which spellings were merged, and which were kept apart."""
        (distinct, spellings), (names, codes) = self.texts, self.labels
        label_of = np.full(len(distinct), -1)
        label_of[spellings] = codes
        strays = [
            k for k, label in enumerate(label_of) if label >= 0 and names[label] != distinct[k]
        ]
        remarks = []
        if strays:
            remarks.append(
                f"merged {np.isin(spellings, strays).sum():,} stray spellings in {self.name!r}, "
                f"such as {distinct[strays[0]]!r} for {names[label_of[strays[0]]]!r}; see data.case"
            )
        alike = Counter(map(any_case, names))
        if apart := [name for name in names if alike[any_case(name)] > 1]:
            remarks.append(
                f"kept {', '.join(map(repr, sorted(apart)[:6]))} apart in {self.name!r}; "
                "data.case=merge would join them"
            )
        return remarks

    def refuse(self, rows: np.ndarray, fault: str) -> NoReturn:
        """Names the first of the rows that are marked."""
        row = int(rows.argmax())
        raise UserError(f"{self.place(row)}: {self.cell(row)[:40]!r} {fault}")


def _as_text(value: float) -> str:
    return "" if value != value else f"{value:.16g}"
