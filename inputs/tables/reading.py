"""Reads a table from a file as people save it, or from a DataFrame."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from handgrad.errors import UserError
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.files import read_as_utf8
from handgrad.inputs.tables.column import Column, Texts
from handgrad.inputs.tables.header import Start, find_start, name_key
from handgrad.inputs.tables.layout import Layout, Notation
from handgrad.inputs.tables.numbers import are_plain_numbers, decimal_mark, parse_number
from handgrad.inputs.tables.records import records
from handgrad.inputs.tables.summaries import without_summaries
from handgrad.inputs.tables.table import Account, Table

MOST_COLUMNS = 20_000
SAMPLED_ROWS, SAMPLED_CELLS = 2000, 100_000


@dataclass
class Expected:
    """What the user's settings, or a trained run, say about the table."""

    target: str | None = None
    inputs: Sequence[str] = ()
    labels: Sequence[str] = ()  # columns whose cells must be kept as they are spelt
    layout: Layout | None = None  # of the file that the run was trained on
    known_labels: Collection[str] = ()

    @property
    def names(self) -> list[str]:
        return [*self.inputs, *filter(None, [self.target])]


def read_table(source: Any, asked: FileFormat, expected: Expected) -> Table:
    """`source` is a path, or anything that makes a pandas DataFrame."""
    if not isinstance(source, str | Path):
        return _from_frame(source, asked, expected)
    if Path(source).suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".zip", ".gz"):
        raise UserError(f"{source} is not plain text: save the table as CSV or TSV")
    return parse_table(read_as_utf8(source, asked.encoding), str(source), asked, expected)


def parse_table(content: bytes, source: str, asked: FileFormat, expected: Expected) -> Table:
    from handgrad.inputs.tables.parsing import parse_rows  # only tables need pyarrow

    start = find_start(
        content, source, asked, expected.names, expected.layout, expected.known_labels
    )
    if start.header and not start.rows:
        raise UserError(f"{source} has no rows below its header, which is line {start.header.line}")
    if start.width > MOST_COLUMNS:
        raise UserError(f"{source} has {start.width:,} columns, over the limit of {MOST_COLUMNS:,}")
    header = start.header.cells if start.header else None
    names = _names(header, start.width, expected, source, [row.cells for row in start.rows])
    sample = _sample(content, start)
    shown = _shown_mark(names, sample, expected)
    layout = Layout(start.separator, header is not None, names=names)
    layout.decimal = asked.decimal or shown or _usual_mark(sample, start.separator, expected.layout)
    notations = _notations(names, layout, expected.layout)

    as_text = {name_key(str(name)) for name in expected.labels}
    numeric = {
        place
        for place, name in enumerate(names)
        if as_text.isdisjoint([name_key(name), str(place + 1)])
        and notations[place].decimal == layout.decimal
        and are_plain_numbers(sample[place], layout.decimal)
    }
    mark = layout.decimal or "point"
    contents, lines, account = parse_rows(content, start, numeric, mark, source)
    del content  # a large file should not stay in memory beside its columns
    account.titles = start.titles
    columns = [
        Column(name, cells, source, lines, asked, notation)
        for name, cells, notation in zip(names, contents, notations, strict=True)
    ]
    table = Table(source, columns, lines, layout, account)
    table = table.without(_rows_equal_to([""] * len(names), table), "empty")
    if header:  # files that were joined repeat it
        table = table.without(_repeats_of(header, table), "repeating the header")
    if not len(table.lines):
        raise UserError(f"{source} has no rows below its header")
    return without_summaries(table, expected.known_labels)


def _names(
    header: list[str] | None, width: int, expected: Expected, source: str, rows: list[list[str]]
) -> list[str]:
    """Where this file or the run's own had no header, columns go by their positions."""
    stored, cells = expected.layout, header or [""] * width
    if stored and stored.names and not (header and stored.header):
        return _by_position(stored.names, expected.target, width, rows, source)
    if stored and not stored.names:  # a run of format 1 may have taken its names from a row of data
        fitting = (row for row in [cells, *rows] if set(expected.inputs) <= set(row))
        cells = next(fitting, cells)
    return [" ".join(name.split()) or f"column {place + 1}" for place, name in enumerate(cells)]


def _by_position(
    names: list[str], target: str | None, width: int, rows: list[list[str]], source: str
) -> list[str]:
    """The file has the training data's columns, with or without the target."""
    without_target = [name for name in names if name != target]
    filled = max((k + 1 for row in rows for k, cell in enumerate(row) if cell), default=width)
    fitting = [option for option in (names, without_target) if filled <= len(option) <= width]
    if not fitting:
        raise UserError(
            f"{source} has {width} columns. Without a header it needs the training data's "
            f"{len(names)}, or {len(without_target)} without the target"
        )
    if len(fitting) > 1 and names[-1] != target:
        raise UserError(
            f"{source}: its last column is empty, so it is unclear whether column "
            f"{names.index(str(target)) + 1} is the target: write NA for a missing value, "
            "or remove the last separator"
        )
    return fitting[0] + [f"column {place + 1}" for place in range(len(fitting[0]), width)]


def _sample(content: bytes, start: Start) -> list[Sequence[str]]:
    """For each column, its first cells and others from all over the file."""
    count = min(SAMPLED_ROWS, SAMPLED_CELLS // start.width)
    rows = [row.cells for row in start.rows[: max(count, 10)]]
    if len(start.rows) > 100:
        places = np.linspace(len(content) // 20, len(content) - 1, count, dtype=int).tolist()
        starts = sorted({content.rfind(b"\n", 0, place) + 1 for place in places})
        lines = [content[first : content.find(b"\n", first) + 1 or None] for first in starts]
        later = [row.cells for row in records(b"".join(lines), start.separator, start.quoted)]
        rows += [row for row in later if not start.header or row != start.header.cells]
    rows = [row for row in rows if len(row) == start.width]
    return list(zip(*rows, strict=True)) or [()] * start.width


def _shown_mark(names: list[str], sample: list[Sequence[str]], expected: Expected) -> str | None:
    """A trained run lets only the columns that it reads speak against its own decimal mark."""
    used = set(map(name_key, expected.names))
    columns = [
        cells
        for name, cells in zip(names, sample, strict=True)
        if not expected.layout or name_key(name) in used
    ]
    return decimal_mark(cell.strip() for row in zip(*columns, strict=True) for cell in row)


def _usual_mark(sample: list[Sequence[str]], separator: str, stored: Layout | None) -> str | None:
    """For a file whose numbers fit both marks. `1.234` has a point, unless a comma casts doubt."""
    if stored and stored.decimal:
        return stored.decimal
    marked = {cell for cells in sample for cell in cells if "." in cell or "," in cell}
    signs = {
        sign for cell in marked if parse_number(cell, "point") for sign in ".," if sign in cell
    }
    return "point" if signs == {"."} and separator != "semicolon" else None


def _notations(names: list[str], layout: Layout, stored: Layout | None) -> list[Notation]:
    known = {name_key(notation.column): notation for notation in stored.notations} if stored else {}
    notations = []
    for name in names:
        notation = known.get(name_key(name), Notation())
        if not (notation.decimal and stored and stored.decimal == layout.decimal):
            notation = replace(notation, decimal=layout.decimal)
        notations.append(notation)
    return notations


def _repeats_of(header: list[str], table: Table) -> np.ndarray:
    """The rows that repeat the header, as it is or in another letter case."""
    found = _rows_equal_to(header, table)
    if len(header) > 1:
        for change in (str.lower, str.upper, str.title):
            if (changed := list(map(change, header))) != header:
                found |= _rows_equal_to(changed, table)
    return found


def _rows_equal_to(cells: list[str], table: Table) -> np.ndarray:
    rows = np.flatnonzero(table.columns[0].equals(cells[0], slice(None)))
    for column, cell in zip(table.columns[1:], cells[1:], strict=True):
        if not len(rows):
            break
        rows = rows[column.equals(cell, rows)]
    found = np.zeros(len(table.lines), bool)
    found[rows] = True
    return found


def _from_frame(source: Any, asked: FileFormat, expected: Expected) -> Table:
    """Every row is kept. Numbers are taken as they are, and text is read as the run's file was."""
    import pandas as pd

    if isinstance(source, dict) and not any(map(pd.api.types.is_list_like, source.values())):
        source = [source]  # one row
    frame, stored = pd.DataFrame(source), expected.layout or Layout()
    if isinstance(frame.index, pd.DatetimeIndex):
        frame = frame.reset_index(allow_duplicates=True)
    if frame.empty:
        raise UserError("the input has no rows")
    header = [str(name) for name in frame.columns]
    unnamed = all(map(str.isdecimal, header)) and not set(expected.inputs) <= set(header)
    if unnamed and not stored.header and _are_chosen_positions(header, len(stored.names)):
        names = [stored.names[int(position)] for position in header]
    else:
        names = _names(None if unnamed else header, len(header), expected, "the input", [])
    layout = Layout(header=not unnamed, decimal=stored.decimal, names=names)
    lines, columns = np.arange(len(frame)) + 2, []
    for place, notation in enumerate(_notations(names, layout, stored)):
        cells = frame.iloc[:, place].infer_objects()
        if cells.dtype.kind in "iuf" and names[place] not in expected.labels:
            content: Texts | np.ndarray = cells.to_numpy(np.float64, na_value=np.nan)
        else:
            content = Texts.of(
                _as_cell(cell) for cell in cells.astype(object).where(cells.notna(), "")
            )
        columns.append(Column(names[place], content, "the input", lines, asked, notation))
    return Table("the input", columns, lines, layout, Account(len(frame)))


def _are_chosen_positions(header: list[str], width: int) -> bool:
    """pandas numbers a file's columns from 0, and they keep those numbers when some are chosen."""
    positions = [int(name) for name in header]
    return positions != list(range(len(positions))) and max(positions) < width


def _as_cell(value: object) -> str:
    """A number among text gets a fourth decimal, so that its point cannot mark thousands."""
    text = str(value).strip()
    return text + "0" if isinstance(value, float) and re.search(r"\.\d{3}$", text) else text
