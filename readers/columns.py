"""One column of a table, read as numbers, dates, labels or sentences."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple, NoReturn

import numpy as np

from handgrad.errors import UserError
from handgrad.readers.dates import date_order, looks_like_date, parse_dates
from handgrad.readers.files import Spelling
from handgrad.readers.numbers import (
    NO_LABEL,
    NO_NUMBER,
    decimal_mark,
    looks_like_number,
    parse_number,
)

SAMPLE = 2000  # the cells, spread over the column, that show its kind
LARGEST = 1e30
USUAL_GAPS = {spelling: "nan" for gap in NO_NUMBER for spelling in (gap, gap.upper())}


def label_key(label: str) -> str:
    """Spellings of one label share a key. A single letter keeps its case: `a` may not be `A`."""
    key = " ".join(unicodedata.normalize("NFKC", label).split())
    key = re.sub(r"(?<=\d)[.,]0$|(?<=\w)\.$", "", key)
    return key.casefold() if len(key) > 1 else key


class Labels(NamedTuple):
    names: list[str]  # each label's most usual spelling
    codes: np.ndarray  # each row's place among them, or −1 if it is missing


@dataclass(eq=False)
class Column:
    name: str
    joined: str  # the cells, stripped, with a NUL between them: far smaller than a list
    source: str
    lines: np.ndarray
    spelling: Spelling
    table_mark: str | None = None  # the decimal mark that the whole table shows
    separator: str = ","

    def place(self, row: int) -> str:
        return f"{self.source}, line {self.lines[row]}, column {self.name!r}"

    def cells(self) -> list[str]:
        return self.joined.split("\0")

    @cached_property
    def _sample(self) -> list[str]:
        filled = list(filter(None, self.cells()))
        for step in (max(1, len(filled) // SAMPLE), 1):
            if found := [c for c in filled[::step] if c.lower() not in NO_NUMBER]:
                return found
        return []

    @cached_property
    def kind(self) -> str:
        """`number`, `date`, `text` or `empty`. A few odd cells leave a number column one, so that
        reading it names them.
        """
        cells, distinct = self._sample, set(self._sample)
        if not cells:
            return "empty"
        if 2 * sum(map(looks_like_date, cells)) > len(cells):
            return "date"
        numbers = set(filter(looks_like_number, distinct))
        codes = [cell for cell in distinct - numbers if re.search(r"[A-Z].*\d", cell)]
        postcodes = all(map(str.isdecimal, distinct)) and any(
            c[0] == "0" and c[2:] for c in distinct
        )
        if postcodes or len(codes) > max(10, len(distinct) / 10):  # such as tickets: 3101, PC 17599
            return "text"
        exact = any(parse_number(n, m) is not None for n in numbers for m in ("point", "comma"))
        mostly = 2 * len(numbers) > len(distinct) or 2 * sum(c in numbers for c in cells) > len(
            cells
        )
        return "number" if mostly and (exact or len(distinct) > 10) else "text"  # 1st, 2nd, 3rd

    @cached_property
    def numbers(self) -> np.ndarray:
        """float64, with NaN for a missing cell."""
        mark = self._mark()
        try:
            if "_" in self.joined or (mark == "comma" and "." in self.joined):
                raise ValueError  # float() would take 1_0 for ten, and 1.000 for one
            cells = (self.joined.replace(",", ".") if mark == "comma" else self.joined).split("\0")
            values = np.fromiter(map(float, map(USUAL_GAPS.get, cells, cells)), float, len(cells))
        except ValueError:
            names, codes = self._distinct()
            parsed = [parse_number(name, mark) for name in names]
            if None in parsed:
                fix = "correct it or, if the column holds labels, add it to data.categories"
                self._refuse(codes == parsed.index(None), f"is not a number: {fix}")
            values = np.array(parsed, np.float64)[codes]
        if (huge := np.abs(values) > LARGEST).any():
            self._refuse(huge, f"is beyond ±{LARGEST:g}: correct it, or leave the cell empty")
        return values

    def _mark(self) -> str:
        if mark := self.spelling.decimal or decimal_mark(self._sample) or self.table_mark:
            return mark
        for sign in ",." if self.separator == ";" else ",":
            for cell in self._sample:
                if sign in cell and parse_number(cell, "comma") is not None:
                    fix = "set data.decimal to point or comma"
                    self._refuse(
                        self.cells().index(cell), f"may have a decimal or thousands mark: {fix}"
                    )
        return "point"

    @cached_property
    def seconds(self) -> np.ndarray:
        """Dates as seconds since 1970, with NaN for a missing cell."""
        names, codes = self._distinct()
        shown, unclear = date_order([name for name in names if not name[:4].isdigit()])
        if unclear and not self.spelling.date_order:
            fix = "set data.date_order to dmy or mdy"
            self._refuse(self.cells().index(unclear), f"may have the day or the month first: {fix}")
        values = parse_dates(names, self.spelling.date_order or shown)
        for code in np.flatnonzero(np.isnan(values)):
            if names[code].lower() not in NO_NUMBER:
                self._refuse(codes == code, "is not a date like the others: correct it")
        return values[codes]

    @property
    def quantities(self) -> np.ndarray:
        """Its numbers or, for a column of dates, its seconds."""
        return self.seconds if self.kind == "date" else self.numbers

    def time_of_day(self) -> np.ndarray:
        """Seconds since midnight."""
        names, codes = self._distinct()
        values = parse_dates([f"1970-01-01 {name}" for name in names], None)
        if (wrong := np.isnan(values)[codes]).any():
            self._refuse(wrong, "is not a time of day: correct it")
        return values[codes]

    @cached_property
    def labels(self) -> Labels:
        spellings, codes = self._distinct()
        places: dict[str, int] = {}
        names: list[str] = []
        missing = NO_NUMBER if self.kind == "number" else NO_LABEL
        merged = np.full(len(spellings), -1)
        for code in np.argsort(-np.bincount(codes), kind="stable"):
            if (key := label_key(spellings[code])) not in missing and spellings[
                code
            ] not in missing:
                merged[code] = places.setdefault(key, len(places))
                if len(places) > len(names):
                    names.append(unicodedata.normalize("NFC", spellings[code]))
        return Labels(names, merged[codes])

    def _distinct(self) -> tuple[list[str], np.ndarray]:
        """The different cells, in the order that they first appear, and each row's."""
        found: defaultdict[str, int] = defaultdict(count().__next__)
        codes = np.fromiter(map(found.__getitem__, self.cells()), np.intp, len(self.lines))
        return list(found), codes

    def _refuse(self, rows: np.ndarray | int, fault: str) -> NoReturn:
        row = rows if isinstance(rows, int) else int(rows.argmax())
        raise UserError(f"{self.place(row)}: {self.cells()[row][:40]!r} {fault}")
