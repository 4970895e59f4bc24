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

from handgrad.storage.tables import as_columns

Seed = Annotated[int, 0, 2**31]
Pair = tuple[float, float]
T = TypeVar("T")


class Page:
    def __init__(self, title: str, inputs: dict[str, Any]) -> None:
        self.title, self.inputs = title, inputs
        self.values: dict[str, Any] = {}
        self.figure: Figure | None = None
        self._lines = [title]

    def say(self, text: str) -> None:
        self._lines += ["", fill(text, 96)]

    def show(self, equation: str, value: T, digits: int = 9) -> T:
        """Prints `equation = value`, and keeps the value under the equation's left side."""
        self.values[equation.partition(" = ")[0]] = plain = _plain(value)
        self._lines.append(f"    {equation} = {_text(plain, digits)}")
        return value

    def table(self, header: Sequence[str], rows: Iterable[Sequence[Any]], digits: int = 4) -> None:
        """Keeps each column under its heading, by the rows' first cells."""
        plain = [[_plain(cell) for cell in row] for row in rows]
        for place, heading in enumerate(header[1:], start=1):
            self.values[heading] = {row[0]: row[place] for row in plain}
        cells = [[_text(cell, digits) for cell in row] for row in plain]
        self._lines += ["", *(f"    {line}" for line in as_columns(header, cells))]

    def panels(self, across: int, down: int = 1, size: Pair = (4.4, 3.5)) -> list[Axes]:
        self.figure = Figure((size[0] * across, size[1] * down), dpi=100, layout="constrained")
        return list(self.figure.subplots(down, across, squeeze=False).flat)

    def png(self) -> bytes | None:
        if self.figure is None:
            return None
        self.figure.savefig(content := io.BytesIO(), format="png")
        return content.getvalue()

    def __repr__(self) -> str:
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
    if torch.is_tensor(value):
        return value.detach().squeeze().tolist()
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _text(value: Any, digits: int) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_text(entry, digits) for entry in value)}]"
    if isinstance(value, float):
        return f"{value + 0.0:.{digits}g}"
    return f"{value:,}" if isinstance(value, int) and abs(value) > 9999 else str(value)
