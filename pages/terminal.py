"""What the commands print."""

from collections.abc import Iterable, Mapping, Sequence
from io import StringIO
from typing import TextIO

# Tables are laid out for a terminal this wide, so that no cell is ever wrapped or cut.
UNLIMITED_WIDTH = 10**9


def print_notes(notes: Iterable[str], stream: TextIO) -> None:
    for note in notes:
        print(f"  {_escaped(note)}", file=stream)
    stream.flush()


def _escaped(text: str) -> str:
    """Spell out control characters. Notes quote users' files, and a terminal would obey them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def print_metrics(metrics: Mapping[str, float]) -> None:
    width = max(10, *map(len, metrics))
    for name, value in metrics.items():
        print(f"  {name:<{width}} {format_number(value)}")


def format_number(value: float) -> str:
    """Four decimals, or scientific notation if the value is very small or very large."""
    if value == 0 or 0.01 <= abs(value) < 1e6:
        return f"{value:.4f}"
    return f"{value:.2e}"


def print_findings(findings: Sequence[object], tracked: bool) -> None:
    if findings:
        print("Diagnosis:", *findings, sep="\n")
    elif tracked:
        print("Diagnosis: no findings")
    else:
        print("Diagnosis: no gradients were recorded")


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    print(*table_lines(header, rows, text_columns), sep="\n")


def table_lines(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> list[str]:
    """A table as plain text. The first `text_columns` are aligned left, and the others right."""
    # Most commands print no table, and start sooner without these imports.
    from rich.console import Console
    from rich.rule import Rule
    from rich.table import Table
    from rich.text import Text

    # Each cell is a `Text`, in which rich looks for no markup, emoji or things to highlight.
    table = Table(box=None, pad_edge=False)
    for place, heading in enumerate(header):
        table.add_column(Text(heading), justify="left" if place < text_columns else "right")
    table.add_row(*(Rule(characters="-") for _ in header))
    for row in rows:
        table.add_row(*(Text(cell) for cell in row))

    # These settings make the text the same in a terminal, a file and a notebook.
    text = StringIO()
    console = Console(
        file=text,
        width=UNLIMITED_WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
        legacy_windows=False,
    )
    console.print(table)
    return [line.rstrip() for line in text.getvalue().splitlines()]
