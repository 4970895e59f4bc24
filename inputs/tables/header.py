"""Finds a table's separator, and where its header and its data start. A row is judged by whether
its cells look like those below them, so a row of data never becomes the header.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from statistics import fmean, median

from handgrad.errors import UserError
from handgrad.inputs.file_format import SEPARATORS, FileFormat
from handgrad.inputs.labels import any_case
from handgrad.inputs.tables.dates import looks_like_date
from handgrad.inputs.tables.layout import Layout
from handgrad.inputs.tables.numbers import is_gap, looks_like_number, parse_number
from handgrad.inputs.tables.records import Record, records, uses_quotes

ROWS, BYTES, COLUMNS = 200, 2**21, 60  # of the file's start, which shows the layout
SENTENCE = 5  # words, on average; names and addresses are shorter
_PUNCTUATION = re.compile(r"[\s_.()\[\]-]+")
_SEVERAL_NUMBERS = re.compile(r"[-+]?[\d.]+ +[-+]?\.?\d[\d. eE+-]*")


def name_key(name: str) -> str:
    """`Bill length (mm)` and `bill_length_mm` are one column."""
    name = unicodedata.normalize("NFKC", name).casefold().strip()
    return name if name.isalnum() else _PUNCTUATION.sub("", name) or name


@dataclass
class Start:
    separator: str
    quoted: bool  # whether quotation marks enclose cells
    header: Record | None
    rows: list[Record]  # the first rows of data
    titles: int  # how many rows above those two are neither

    @property
    def width(self) -> int:
        return len(self.header.cells) if self.header else _usual_width(self.rows)


def find_start(
    content: bytes,
    source: str,
    asked: FileFormat,
    wanted: Collection[str],
    stored: Layout | None,
    known_labels: Collection[str],
) -> Start:
    """`wanted` are the names that the user or the run expects in a header.

    `known_labels` are cells that the run has seen in its training data.
    """
    start = content[: content.find(b"\n", BYTES) + 1 or None]
    names = {name_key(name) for name in wanted}
    separators = [asked.separator] if asked.separator else list(SEPARATORS)
    separators.sort(key=lambda name: not (stored and stored.separator == name))  # it wins a tie
    quoted = {name: uses_quotes(content, name) for name in separators}
    heads = {name: _head(start, name, quoted[name]) for name in separators}
    separator = max(heads, key=lambda name: _fit(heads[name], name, names))
    head = heads[separator]
    if not head:
        raise UserError(f"{source} is empty")
    header, first = _header_and_first_row(head, source, asked.header, names, stored)
    expects_no_header = stored is not None and not stored.header and not asked.header
    if header and expects_no_header and any(any_case(c) in known_labels for c in header.cells if c):
        header, first = None, first - 1  # it is a row of data whose numbers are missing
    if header is None:
        while first > 0 and _is_sparse_data(head[first - 1], head[first:], known_labels):
            first -= 1
    titles = first - 1 if header else first
    return Start(separator, quoted[separator], header, head[first:], titles)


def _is_sparse_data(row: Record, below: list[Record], known_labels: Collection[str]) -> bool:
    """A row with many empty cells resembles a title. But a title starts in the first column, and
    holds none of the labels that the data has.
    """
    if below and len(row.cells) != _usual_width(below):
        return False
    if not row.cells[0] or any(any_case(cell) in known_labels for cell in row.cells if cell):
        return True
    same_width = [other.cells for other in below if len(other.cells) == len(row.cells)]
    columns = zip(row.cells, zip(*same_width, strict=True), strict=False)
    return any(cell and cell in column for cell, column in columns)


def _head(start: bytes, separator: str, quoted: bool) -> list[Record]:
    filled = (row for row in records(start, separator, quoted) if any(map(str.strip, row.cells)))
    head = islice(filled, ROWS)
    return [Record(line, [cell.strip() for cell in cells]) for line, cells in head]


def _usual_width(rows: Sequence[Record]) -> int:
    return Counter(len(row.cells) for row in rows[len(rows) // 4 :]).most_common(1)[0][0]


def _named(row: Record, names: set[str]) -> int:
    return len(names.intersection(map(name_key, row.cells))) if names else 0


def _fit(head: list[Record], separator: str, names: set[str]) -> tuple[int, float]:
    """How many of the names a separator shows, and how evenly it cuts the rows."""
    if not head:
        return -1, 0
    width = _usual_width(head)
    words = {name for name in names if not looks_like_number(name)}
    named = [(_named(row, words), len(row.cells)) for row in head[: 1 + 2**14 // width]]
    hits, named_width = max(named)
    if width == 1:
        return hits, 0.1
    if hits and named_width == 1:  # a lone name, above sentences that this separator would cut
        return hits, 0.05
    share = fmean(len(row.cells) == width for row in head[len(head) // 4 :])
    if separator == "spaces":  # any sentence has spaces
        return (hits, 0.5) if share > 0.9 else (0, 0)
    filled = {sum(map(bool, row.cells)) for row in head[len(head) // 4 :]}
    aligned_by_tabs = separator == "tab" and share < 1 and len(filled) == 1
    if aligned_by_tabs or any(map(_holds_several_numbers, head[-1].cells)):  # so spaces fit better
        return hits, 0.4 * share
    return hits, 0.5 + share


def _holds_several_numbers(cell: str) -> bool:
    one = parse_number(cell, "point") is not None or parse_number(cell, "comma") is not None
    return not one and bool(_SEVERAL_NUMBERS.match(cell))


def _header_and_first_row(
    head: list[Record], source: str, asked: str | None, names: set[str], stored: Layout | None
) -> tuple[Record | None, int]:
    """The header, if there is one, and the place in `head` of the first row of data."""
    width, verdict = _usual_width(head), _judge(head)
    usually_filled = median(sum(map(bool, row.cells)) for row in head[len(head) // 4 :])

    def is_full(row: Record) -> bool:
        filled = sum(map(bool, row.cells))
        if len(row.cells) == width and all(row.cells[1:]):  # pandas gives its index no name
            return True
        return filled >= usually_filled or (len(row.cells) >= width and filled > usually_filled / 2)

    first_data = next((place for place, row in enumerate(head) if verdict(row) == "data"), None)
    first_full = next(place for place, row in enumerate(head) if is_full(row))
    if asked == "false":
        return None, first_full if first_data is None else min(first_data, first_full)

    # First look for the header among the rows above the data. The others there are titles.
    above = head[:first_data]
    if stored and stored.header and len(names) > 1:  # its names say more than their looks do
        above = head[: max(len(above), first_full + 1)]
    best = max(above, key=lambda row: (is_full(row), _named(row, names)), default=None)
    if best is not None:
        lacks_one_name = width > 2 and len(best.cells) == width - 1  # as R writes a header
        if is_full(best) or lacks_one_name or _named(best, names) > 1:
            if asked or _named(best, names) or verdict(best) == "names":
                return _fitted_to_rows(best, head, stored), head.index(best) + 1
            if stored is None:
                raise _question(source, best)
            return (best, head.index(best) + 1) if stored.header else (None, first_full)

    # No row above the data fits. The first row that looks like data may still be a header,
    # because names can be numbers too.
    row = head[first_data or 0]
    if asked == "true" or (not stored and _numbers_are_names(row, head, names, source)):
        return row, head.index(row) + 1
    if stored and len(row.cells) > 2 and _is_pandas_header(row):
        raise _question(source, row)
    return None, head.index(row)


def _is_pandas_header(row: Record) -> bool:
    """Columns without names are saved as 0, 1, 2, ..., after an empty cell for the index."""
    names = row.cells if row.cells[0] else row.cells[1:]
    return names == [str(number) for number in range(len(names))]


def _question(source: str, row: Record) -> UserError:
    return UserError(
        f"{source}, line {row.line}: {', '.join(row.cells)[:60]!r} may be the header or a row of "
        "data: set data.header to true or false"
    )


def _starts_with_an_index(rows: list[Record]) -> bool:
    """Whether the first column counts the rows from 0, or gives each one a date."""
    first_cells = [row.cells[0] for row in rows]
    is_count = first_cells == [str(number) for number in range(len(rows))]
    return len(rows) > 1 and (is_count or all(map(looks_like_date, first_cells)))


def _fitted_to_rows(header: Record, head: list[Record], stored: Layout | None) -> Record:
    """NumPy writes # before the names, and R writes no name over the column that names the rows."""
    rows = head[head.index(header) + 1 :]
    if header.cells[0] == "#" and rows and len(header.cells) == _usual_width(rows) + 1:
        return Record(header.line, header.cells[1:])
    had_row_names = stored is not None and stored.names[:1] == ["column 1"]
    if (len(rows) < 2 and not had_row_names) or len(header.cells) < 2:
        return header
    one_more = all(len(row.cells) == len(header.cells) + 1 for row in rows)
    all_different = len({row.cells[0] for row in rows}) == len(rows)
    if one_more and all_different and any(row.cells[-1] for row in rows):
        return Record(header.line, ["", *header.cells])
    return header


def _is_quantity(cell: str) -> bool:
    return looks_like_number(cell) or looks_like_date(cell)


def _judge(head: list[Record]) -> Callable[[Record], str]:
    """A function that calls a row `data`, `names` or `unclear`."""
    width = _usual_width(head)
    rows = [row.cells for row in head if len(row.cells) == width]
    places = sorted({*range(min(width, COLUMNS)), width - 1})
    columns = {place: [row[place] for row in rows if not is_gap(row[place])] for place in places}
    votes = {place: _voter(cells) for place, cells in columns.items() if len(cells) > 1}

    def verdict(row: Record) -> str:
        if len(row.cells) != width:
            return "unclear" if any(map(_is_quantity, row.cells)) else "names"
        count = Counter(vote(row.cells[place]) for place, vote in votes.items())
        if count["word over numbers"]:
            return "names" if count["word over numbers"] > count["number"] else "unclear"
        if count["number"] or count["like the others"] > 2 * count["unlike the others"]:
            return "data"
        if not votes:  # the file's only row
            return "data" if any(map(_is_quantity, row.cells)) else "unclear"
        return "names" if count["unlike the others"] and not count["like the others"] else "unclear"

    return verdict


def _voter(cells: list[str]) -> Callable[[str], str]:
    """What a cell of this column says about its row."""
    others = cells[1:]  # the first may be the name
    holds_quantities = 2 * sum(map(_is_quantity, others[-40:])) > len(others[-40:])
    holds_sentences = fmean(len(cell.split()) for cell in others) >= SENTENCE
    counts = Counter(map(any_case, cells))

    def vote(cell: str) -> str:
        if is_gap(cell):
            return "none"
        if holds_quantities:
            return "number" if _is_quantity(cell) else "word over numbers"
        if counts[any_case(cell)] > 1 or (holds_sentences and len(cell.split()) >= SENTENCE):
            return "like the others"
        return "unlike the others" if holds_sentences or 2 * len(counts) < len(cells) else "none"

    return vote


def _numbers_are_names(row: Record, head: list[Record], names: set[str], source: str) -> bool:
    """Years, wavelengths and pandas' 0, 1, 2 are names. They rise evenly, and the rows do not."""

    def rise_evenly(cells: list[str]) -> bool:
        numbers = [n for n in (parse_number(cell, "point") for cell in cells) if n and n == n]
        if "0" in cells[:2]:
            numbers.insert(0, 0.0)
        steps = {round(later - earlier, 6) for earlier, later in pairwise(numbers)}
        counts = steps == {1} and (numbers[0] <= 1 or numbers[0] > 1000)
        return len(steps) == 1 and min(steps) > 0 and (len(numbers) > 3 or counts)

    no_position = {name for name in names if not name.isdecimal() or int(name) > len(row.cells)}
    below = head[head.index(row) + 1 :]
    unseen = {name for name in no_position if not any(_named(other, {name}) for other in below)}
    if _named(row, unseen):
        return True
    if not row.cells[0] and _is_pandas_header(row) and _starts_with_an_index(below):
        return True
    if not rise_evenly(row.cells) or any(rise_evenly(other.cells) for other in below):
        return False
    if len(row.cells) > 3:
        return True
    raise _question(source, row)
