"""Fitted objects as plain data and back, by stable names."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from handgrad.models.form import Form
from handgrad.readers.files import Spelling
from handgrad.storage.parts import Part

Columns = dict[str, Any]
"""Part of a table of predictions: a list or an array for each heading."""

Place = Callable[[int], str]
"""Where an example is, for a message."""

_KINDS: dict[str, Any] = {}


class Stored:
    """A dataclass whose fields are numbers, strings, lists of them, or further `Stored` objects.

    Its `kind` and its field names are part of the checkpoint format.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls.kind, _KINDS[kind] = kind, cls

    def plain(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        return {"kind": self.kind} | {
            name: value.plain() if isinstance(value, Stored) else value
            for name, value in values.items()
        }


def restore(plain: dict[str, Any]) -> Any:
    values = {name: restore(v) if isinstance(v, dict) else v for name, v in plain.items()}
    return _KINDS[values.pop("kind")](**values)


class Preparation(Stored):
    """Turns the user's data into a model's inputs, and its outputs into the user's terms."""

    targets: Any  # Classes or Values

    @property
    def form(self) -> Form:
        raise NotImplementedError

    @property
    def task(self) -> str:
        return self.targets.task

    def meanings(self) -> list[Any]:
        """What the prepared numbers stand for, without the digits that differ between machines."""
        plain: Any = self.plain()
        targets = plain.get("targets", {})
        labels = [
            targets.get("names"),
            plain.get("levels"),
            (plain.get("vocabulary") or {}).get("tokens"),
        ]
        scalers = filter(None, [plain.get("scaler"), targets.get("scaler")])
        return [
            *labels,
            *(f"{x:.4g}" for scaler in scalers for x in scaler["mean"] + scaler["std"]),
        ]

    def read(self, source: Any, spelling: Spelling, labelled: bool, notes: list[str]) -> Part:
        """New examples, with targets if `labelled`. What the user should know goes in `notes`."""
        raise NotImplementedError

    def answers(self, part: Part, rows: Tensor, output: Tensor, lengths: Tensor | None) -> Columns:
        """A line for each example, or for each of its steps."""
        columns: Columns = {part.key: part.keys_of(rows)}
        if self.form.every_step:
            real = np.ones(output.shape[:2], bool)
            if lengths is not None:
                real = np.arange(output.shape[1]) < lengths.numpy()[:, None]
            examples, steps = real.nonzero()
            columns = {part.key: part.keys_of(rows[examples]), "step": steps}
            output = output[examples, steps]
        return columns | self.targets.decode(output)
