"""A table's rows as columns. pyarrow parses them, and Python first tidies an irregular file."""

import csv
import io
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from handgrad.errors import UserError
from handgrad.inputs.file_format import SEPARATORS
from handgrad.inputs.tables.column import Texts
from handgrad.inputs.tables.header import BYTES, Start
from handgrad.inputs.tables.numbers import GAP_SPELLINGS
from handgrad.inputs.tables.records import records
from handgrad.inputs.tables.table import Account

MOST_THREADS = 8
WIDE = 1000  # columns; pyarrow builds a search tree of the gaps' spellings for each one
Contents = list[Texts | np.ndarray]


@dataclass
class Body:
    """Rows without a header, in pieces that threads can parse apart."""

    pieces: list[memoryview]
    counts: list[int]  # the rows that each piece should have
    separator: str
    quoted: bool


def parse_rows(
    content: bytes, start: Start, numeric: Collection[int], mark: str, source: str
) -> tuple[Contents, np.ndarray, Account]:
    """Each column, and each row's line. `numeric` are the columns that seem to be plain numbers."""
    separator, quoted = SEPARATORS[start.separator], start.quoted
    spaced_quotes = quoted and f'{separator} "'.encode() in content[:BYTES]  # pyarrow keeps those
    if start.separator != "spaces" and not spaced_quotes:
        body = Body(*_a_row_a_line(content, start), separator, quoted)
        if columns := _parse(body, start.width, numeric, mark):
            first, count = start.rows[0].line, sum(body.counts)
            return columns, np.arange(first, first + count), Account(count)
    tidy, lines, account = _tidied(content.rstrip(b"\n"), start, source)
    columns = _parse(Body([tidy], [len(lines)], "\t", True), start.width, numeric, mark)
    assert columns is not None
    return columns, lines, account


def _a_row_a_line(content: bytes, start: Start) -> tuple[list[memoryview], list[int]]:
    """The pieces and their counts, if each line from the first row on is one row."""
    offset, end = 0, len(content)
    for _ in range(start.rows[0].line - 1):
        offset = content.index(b"\n", offset) + 1
    while content[end - 1 : end] == b"\n":
        end -= 1
    size = max(2**20, 2**10 * start.width)  # bytes; each column of each piece has a fixed cost
    pieces, counts = [], []
    while offset < end:
        stop = content.find(b"\n", offset + size, end) + 1 or end
        pieces.append(memoryview(content)[offset:stop])
        counts.append(np.count_nonzero(np.frombuffer(pieces[-1][:-1], np.uint8) == ord("\n")) + 1)
        offset = stop
    return pieces, list(map(int, counts))


def _parse(body: Body, width: int, numeric: Collection[int], mark: str) -> Contents | None:
    """None unless the body has exactly the expected rows and columns."""
    if numeric:
        with suppress(pa.ArrowInvalid):  # a cell further down may be no plain number after all
            return _columns(body, width, sorted(numeric), mark)
    with suppress(pa.ArrowInvalid):
        return _columns(body, width, [], mark)
    return None


def _columns(body: Body, width: int, numeric: list[int], mark: str) -> Contents:
    textual = sorted(set(range(width)).difference(numeric))
    types = {str(place): pa.float64() for place in numeric}
    types |= {str(place): pa.dictionary(pa.int32(), pa.string()) for place in textual}
    names = [str(place) for place in range(width)]
    reading = arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=2**31 - 1)
    parsing = arrow_csv.ParseOptions(
        delimiter=body.separator, quote_char='"' if body.quoted else False, ignore_empty_lines=False
    )
    converting = arrow_csv.ConvertOptions(
        column_types=types,
        null_values=GAP_SPELLINGS if width < WIDE else ["", "NA", "NaN", "?"],
        decimal_point="." if mark == "point" else ",",
        check_utf8=False,
    )
    edges = list(accumulate(body.counts, initial=0))
    numbers = np.empty((len(numeric), edges[-1]))

    def parse_piece(number: int) -> Any:
        """Writes its numbers into their place, and returns its texts."""
        rows = arrow_csv.read_csv(pa.py_buffer(body.pieces[number]), reading, parsing, converting)
        if len(rows) != body.counts[number]:
            raise pa.ArrowInvalid("a quoted cell has several lines")
        if numeric:
            (batch,) = rows.to_batches()
            block = batch.select(numeric).to_tensor(null_to_nan=True, row_major=False).to_numpy()
            numbers[:, edges[number] : edges[number + 1]] = block.T
        return rows.select(textual)

    with ThreadPoolExecutor(min(pa.cpu_count(), MOST_THREADS)) as pool:
        texts = pa.concat_tables(pool.map(parse_piece, range(len(body.pieces))))
        columns: dict[int, Texts | np.ndarray] = dict(zip(numeric, numbers, strict=True))
        columns |= zip(textual, pool.map(_texts, texts.columns), strict=True)
    return [columns[place] for place in range(width)]


def _texts(cells: Any) -> Texts:
    encoded = cells.combine_chunks()
    stripped = compute.utf8_trim_whitespace(encoded.dictionary).dictionary_encode()
    places, codes = (
        np.frombuffer(x.indices.buffers()[1], np.int32, len(x)) for x in (stripped, encoded)
    )
    return Texts(stripped.dictionary.to_pylist(), places.take(codes))


def _tidied(content: bytes, start: Start, source: str) -> tuple[memoryview, np.ndarray, Account]:
    """The rows again, each as wide as the table. Remarks of one cell may follow the last row."""
    width = needed = start.width
    model = f"line {start.rows[0].line}"
    if start.header:
        needed = max(place + 1 for place, name in enumerate(start.header.cells) if name)
        model = f"the header on line {start.header.line}"
    tidy = io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")
    writer = csv.writer(tidy, delimiter="\t", lineterminator="\n")
    lines, remarks, blanks = [], list[int](), []
    for line, cells in records(content, start.separator, start.quoted, source):
        if line < start.rows[0].line:
            continue
        if not any(map(str.strip, cells)):
            blanks.append(line)
        elif len(cells) == 1 and (needed > 1 or cells[0].startswith("```")):
            remarks.append(line)
        elif remarks or len(cells) < needed or any(map(str.strip, cells[width:])):
            line, found = (remarks[0], 1) if remarks else (line, len(cells))
            raise UserError(
                f"{source}, line {line}: this row has {found} cells, and {model} has {needed}"
            )
        else:
            writer.writerow(cells if len(cells) == width else (cells + [""] * width)[:width])
            lines.append(line)
    if not lines:
        raise UserError(f"{source} has no rows as wide as {model}")
    account = Account(len(lines) + len(remarks) + len(blanks))
    account.leave_out("empty", blanks)
    account.leave_out("with one cell, below the table", remarks)
    written: Any = tidy.detach()
    return written.getbuffer(), np.array(lines), account
