"""Tables as text: CSV for spreadsheets, and aligned columns for a terminal."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len


def as_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """Keep a spreadsheet from running a user's text as a formula."""
    risky = isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if risky and not re.fullmatch(r"[+-][\d.]+(e[+-]?\d+)?", str(cell)) else cell


def as_columns(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> Iterator[str]:
    """Aligned and never wrapped or cut. The columns after the text ones are set to the right."""
    lines = [header, *rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [
            cell + gap if place < text_columns else gap + cell
            for place, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        ]
        yield "  ".join(cells).rstrip()
