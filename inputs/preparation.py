"""What is fitted on training data and stored with a run: scalers, vocabularies, fill values."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.splits import Split
from handgrad.inputs.stored import Stored
from handgrad.models.data_shape import DataShape

Columns = dict[str, Any]
"""Part of a table of predictions: a list or an array for each heading."""

Place = Callable[[int], str]
"""Where an example is, for a message."""


class Preparation(Stored):
    """Turns the user's data into a model's inputs, and its outputs into the user's terms."""

    targets: Any  # Classes or Values

    @property
    def data_shape(self) -> DataShape:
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

    def decisions(self) -> dict[str, Any]:
        """The settings that make the data module read the training data as it did."""
        return {}

    def baselines(self, split: Split) -> dict[str, float]:
        """The scores of simple rules that need more than one constant answer."""
        return {}

    def for_export(self) -> dict[str, Any]:
        return self.plain()

    def read(self, source: Any, asked: FileFormat, labelled: bool, notes: list[str]) -> Split:
        """New examples, with targets if `labelled`. What the user should know goes in `notes`."""
        raise NotImplementedError

    def answers(
        self, split: Split, rows: Tensor, output: Tensor, lengths: Tensor | None
    ) -> Columns:
        """A line for each example, or for each of its steps."""
        columns: Columns = {split.key: split.keys_of(rows)}
        if self.data_shape.every_step:
            real = np.ones(output.shape[:2], bool)
            if lengths is not None:
                real = np.arange(output.shape[1]) < lengths.numpy()[:, None]
            examples, steps = real.nonzero()
            columns = {split.key: split.keys_of(rows[examples]), "step": steps}
            output = output[examples, steps]
        return columns | self.targets.decode(output)
