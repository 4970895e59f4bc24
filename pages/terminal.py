"""What the commands print."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

from handgrad.storage.tables import as_columns


def print_notes(notes: Iterable[str], stream: TextIO) -> None:
    """The notes quote users' files, whose control characters a terminal would obey."""
    for note in notes:
        print(" ", "".join(c if c.isprintable() else repr(c)[1:-1] for c in note), file=stream)
    stream.flush()


def print_metrics(metrics: Mapping[str, float]) -> None:
    width = max(10, *map(len, metrics))
    for name, value in metrics.items():
        print(f"  {name:<{width}} {figure(value)}")


def figure(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 0.01 <= abs(value) < 1e6 else f"{value:.2e}"


def print_findings(findings: Sequence[object], tracked: bool) -> None:
    if findings:
        print("Diagnosis:", *findings, sep="\n")
    else:
        print("Diagnosis:", "no findings" if tracked else "no gradients were recorded")


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    print(*as_columns(header, rows, text_columns), sep="\n")
