"""Tables as text: aligned columns for a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len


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
