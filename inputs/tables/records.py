"""A file's rows one by one, with their lines. This is slow, so most files need only their start."""

import csv
import re
from collections.abc import Iterator
from io import BytesIO
from typing import Any, NamedTuple

from handgrad.errors import UserError
from handgrad.inputs.file_format import SEPARATORS

_QUOTED_CELL = re.compile(rb'(?:^|\t)"(?P<closed>(?:[^"]+|"")*+" *(?=\t|$))?', re.MULTILINE)


class Record(NamedTuple):
    line: int  # where it starts
    cells: list[str]


def uses_quotes(content: bytes, separator: str) -> bool:
    """Files with tabs seldom quote. There a quotation mark is text, unless all fit as quotes."""
    if separator != "tab" or b"\t" not in content or b'"' not in content:
        return True
    return all(match["closed"] for match in _QUOTED_CELL.finditer(content))


def records(
    content: bytes, separator: str, quoted: bool, source: str | None = None
) -> Iterator[Record]:
    """With `source`, the name of the file, a stray quotation mark is an error."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    lines: Iterator[str] = map(bytes.decode, BytesIO(content))
    if separator == "spaces":
        lines = (line.replace("\t", " ").strip() for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=SEPARATORS[separator], skipinitialspace=True, strict=True, quoting=quoting
    )
    while True:
        line = reader.line_num + 1
        try:
            yield Record(line, next(reader))
        except StopIteration:
            return
        except csv.Error:
            if source is not None:
                raise UserError(
                    f"{source}, line {line}: a quotation mark opens a cell and does not end it: "
                    "quote the whole cell, and double each mark inside it"
                ) from None
