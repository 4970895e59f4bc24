"""CSV and TSV files as people save them: finds the separator, the header and the rows of data."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from handgrad.errors import UserError
from handgrad.readers.columns import Column
from handgrad.readers.files import Spelling, pieces, read_text
from handgrad.readers.numbers import decimal_mark

SEPARATORS = "\t;|,"  # a comma comes last, since it may be a decimal mark
HEAD = 200  # the rows that show the layout
MOST_COLUMNS = 20_000
SUMMARY = re.compile(
    r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean|合计|合計|总计|итого):?", re.IGNORECASE
)


def name_key(name: str) -> str:
    """`Bill length (mm)` and `bill_length_mm` are one column."""
    name = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"[\s_.()\[\]-]+", "", name) or name


@dataclass
class Table:
    source: str  # the file, for messages
    columns: list[Column]
    lines: np.ndarray  # where each row starts in the file
    notes: list[str]  # what was left out

    def column(self, name: str) -> Column:
        found = [c for c in self.columns if c.name == name]
        found = found or [c for c in self.columns if name_key(c.name) == name_key(name)]
        if len(found) > 1:
            raise UserError(f"{self.source} has {len(found)} columns named {name!r}: rename one")
        if not found:
            raise UserError(f"{self.source} has no column {name!r}; {self.listing()}")
        return found[0]

    def listing(self) -> str:
        names = [repr(column.name[:40]) for column in self.columns]
        more = f" and {len(names) - 30} more" if len(names) > 30 else ""
        encoding = self.columns[0].spelling.encoding if self.columns else "utf-8"
        read_as = "" if encoding == "utf-8" else f"read with data.encoding={encoding}, "
        return f"{read_as}its header names {', '.join(names[:30])}{more}"


def read_table(path: str | Path, spelling: Spelling, expected: Sequence[str] = ()) -> Table:
    """The header is the row that has most of the `expected` names."""
    if Path(path).suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".zip", ".gz"):
        raise UserError(f"{path} is not plain text: save the table as CSV or TSV")
    return parse_table(read_text(path, spelling.encoding), str(path), spelling, expected)


def parse_table(text: str, source: str, spelling: Spelling, expected: Sequence[str] = ()) -> Table:
    separator, header_line, header = _layout(text, {name_key(name) for name in expected})
    if len(header) > MOST_COLUMNS:
        raise UserError(f"{source} has {len(header):,} columns, over the limit of {MOST_COLUMNS:,}")
    notes: list[str] = []
    rows = _body(_records(text, separator, source), header_line, header, source, notes)
    blocks, numbers, head = [], [], list[str]()
    while block := list(islice(rows, 256)):
        lines, cells = zip(*block, strict=True)
        numbers.append(np.array(lines))
        blocks.append(["\0".join(map(str.strip, column)) for column in zip(*cells, strict=True)])
        head = head or [cell.strip() for row in cells for cell in row]
    if not blocks:
        raise UserError(f"{source} has no rows below its header, which is line {header_line}")
    starts, mark = np.concatenate(numbers), spelling.decimal or decimal_mark(head)
    columns = []
    for place, name in enumerate(header):
        joined = "\0".join(block[place] for block in blocks)
        if name.strip() or joined.strip("\0"):
            name = " ".join(name.split()) or f"column {place + 1}"
            columns.append(Column(name, joined, source, starts, spelling, mark, separator))
    return _without_summary(Table(source, columns, starts, notes))


def _records(text: str, separator: str, source: str | None) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its first line. Without `source`, a bad quote ends it."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    lines = chain.from_iterable(map(StringIO, pieces(text, 2**18, "\n")))
    # Files with tabs seldom quote: there a quotation mark is text, unless it fits as a quote.
    plain = separator == "\t" and re.search(r'(^|\t)"(?!([^"]|"")*+" *(\t|$))', text, re.MULTILINE)
    quoting: Any = csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting
    )
    line = 1
    while True:
        try:
            for row in reader:
                if row and (row[0].strip() or any(map(str.strip, row))):
                    yield line, row
                line = reader.line_num + 1
            return
        except csv.Error:
            if source is not None:
                raise UserError(
                    f"{source}, line {line}: a quotation mark opens a cell and does not end it: "
                    "quote the whole cell, and double each mark inside it"
                ) from None
            line = reader.line_num + 1


def _layout(text: str, expected: set[str]) -> tuple[str, int, list[str]]:
    """The separator, and the header with its line."""
    options = []
    for separator in SEPARATORS:
        head = list(islice(_records(text[: 2**21], separator, None), HEAD))
        if not head:
            continue
        width = Counter(len(row) for _, row in head).most_common(1)[0][0]

        def rank(record: tuple[int, list[str]], width: int = width) -> tuple[int, bool]:
            names = {name_key(cell) for cell in record[1]} - {""}
            return len(names & expected), len(names) > 0.7 * width

        line, header = max(head, key=rank)
        below = [len(row) == len(header) for start, row in head if start >= line]
        score = rank((line, header))[0], len(header) > 1 and sum(below) / len(below)
        options.append((score, separator, line, header))
    if not options:
        return ",", 1, [""]
    return max(options, key=lambda option: option[0])[1:]


def _body(
    records: Iterator[tuple[int, list[str]]], header_line: int, header: list[str], source: str,
    notes: list[str],
) -> Iterator[tuple[int, list[str]]]:  # fmt: skip
    """The rows of data, each as wide as the header. A remark may follow the last of them."""
    width = len(header)
    named = max((place + 1 for place, name in enumerate(header) if name.strip()), default=width)
    remark = None
    for line, row in records:
        if line <= header_line or row == header:  # files that were joined repeat it
            continue
        if len(row) == 1 and (named > 1 or row[0].startswith("```")):
            remark = remark or (line, row)
            continue
        if remark:
            line, row = remark
        if len(row) != width:
            if len(row) < named or any(map(str.strip, row[width:])):
                raise UserError(
                    f"{source}, line {line}: this row has {len(row)} cells, and the header on "
                    f"line {header_line} has {named}"
                )
            row = (row + [""] * width)[:width]
        yield line, row
    if remark:
        notes.append(f"left out line {remark[0]} and below, which have one cell")


def _without_summary(table: Table) -> Table:
    """Leave out last rows that start with a word such as Total, or that sum the rows above."""
    while len(table.lines) > 1:
        filled = [column for column in table.columns if not column.joined.endswith("\0")]
        word = filled[0].joined.rpartition("\0")[2] if filled else ""
        if SUMMARY.fullmatch(word) and filled[0].cells().count(word) == 1:
            reason = f"starts with {word!r}"
        elif filled and len(table.lines) > 5 and all(map(_ends_in_its_sum, filled)):
            reason = "sums the rows above"
        else:
            break
        table.notes.append(f"left out line {table.lines[-1]}, which {reason}")
        table.lines = table.lines[:-1]
        table.columns = [
            replace(c, joined=c.joined.rpartition("\0")[0], lines=table.lines)
            for c in table.columns
        ]
    return table


def _ends_in_its_sum(column: Column) -> bool:
    try:
        values = column.numbers if column.kind == "number" else np.zeros(2)
    except UserError:  # whoever uses the column will meet it again
        return False
    gap = abs(np.nansum(values[:-1]) - values[-1])
    return bool(np.count_nonzero(values[:-1]) > 2 and gap < 1e-4 * abs(values[-1]))
