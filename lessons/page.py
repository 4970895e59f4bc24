"""What a lesson writes on: its steps as text, its numbers by name, and a picture."""

import io
import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from textwrap import fill
from typing import Annotated, Any, TypeVar

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from handgrad.pages.terminal import table_lines

Seed = Annotated[int, 0, 2**31]
Pair = tuple[float, float]
T = TypeVar("T")


class Page:
    """A lesson's output. `values` keeps every number that was shown, for tests and notebooks."""

    def __init__(self, title: str, inputs: dict[str, Any]) -> None:
        self.title, self.inputs = title, inputs
        self.values: dict[str, Any] = {}
        self.figure: Figure | None = None
        self._lines = [title]

    def say(self, text: str) -> None:
        """Print a paragraph."""
        self._lines += ["", fill(text, 96)]

    def formula(self, text: str) -> None:
        """Print a formula that has no value to show, on a line of its own."""
        self._lines.append(f"    {text}")

    def show(self, equation: str, value: T, digits: int = 9) -> T:
        """Print `equation = value`. `values` keeps the value under the equation's left side."""
        plain = _plain(value)
        left_side, _, _ = equation.partition(" = ")
        self.values[left_side] = plain
        self._lines.append(f"    {equation} = {_text(plain, digits)}")
        return value

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 4) -> None:
        """Print a table. `values[heading][first cell of a row]` keeps each of the other cells."""
        plain = [[_plain(cell) for cell in row] for row in rows]
        for place, heading in enumerate(header[1:], start=1):
            self.values[heading] = {row[0]: row[place] for row in plain}
        cells = [[_text(cell, digits) for cell in row] for row in plain]
        self._lines += ["", *(f"    {line}" for line in table_lines(header, cells))]

    def panels(self, across: int, down: int = 1, size: Pair = (4.4, 3.5)) -> list[Axes]:
        """Start the picture as a grid of panels. `size` is one panel's, in inches."""
        self.figure = Figure((size[0] * across, size[1] * down), dpi=100, layout="constrained")
        return list(self.figure.subplots(down, across, squeeze=False).flat)

    def png(self) -> bytes | None:
        if self.figure is None:
            return None
        content = io.BytesIO()
        self.figure.savefig(content, format="png")
        return content.getvalue()

    def __repr__(self) -> str:
        # The inputs appear as one would type them: without spaces, and with 2 for 2.0.
        typed = {
            name: re.sub(r" |\.0\b", "", str(_plain(value))) for name, value in self.inputs.items()
        }
        given = " ".join(f"{name}={value}" for name, value in typed.items())
        return "\n".join([*self._lines, "", f"Inputs: {given}"])

    def _repr_html_(self) -> str:
        png = self.png()
        picture = f'<img src="data:image/png;base64,{b64encode(png).decode()}">' if png else ""
        return f"<pre>{escape(repr(self))}</pre>{picture}"


def _plain(value: Any) -> Any:
    """The value with its tensors and tuples turned into numbers and lists."""
    if torch.is_tensor(value):
        return value.detach().squeeze().tolist()
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return value


def _text(value: Any, digits: int) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_text(entry, digits) for entry in value)}]"
    if isinstance(value, float):
        return f"{value + 0.0:.{digits}g}"  # adding 0.0 turns -0.0 into 0.0
    if isinstance(value, int) and abs(value) > 9999:
        return f"{value:,}"
    return str(value)
