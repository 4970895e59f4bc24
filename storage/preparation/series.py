"""A table in time order, cut into windows for forecasting."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handgrad.errors import UserError
from handgrad.models.form import Form
from handgrad.readers.files import Spelling
from handgrad.readers.table import Table
from handgrad.readers.timeline import Timeline, timeline
from handgrad.storage.parts import Part, Windows
from handgrad.storage.preparation.base import Columns, Preparation
from handgrad.storage.preparation.scaling import Scaler
from handgrad.storage.preparation.table import as_table
from handgrad.storage.preparation.targets import Values


def carried_forward(values: np.ndarray, fills: list[float]) -> np.ndarray:
    """A missing value repeats the one before it, never a later one. At the start it is the fill."""
    values = np.vstack([fills, values])
    latest = np.where(np.isnan(values), 0, np.arange(len(values))[:, None])
    return np.take_along_axis(values, np.maximum.accumulate(latest), axis=0)[1:]


@dataclass
class SeriesPreparation(Preparation, kind="series"):
    columns: list[str]  # the target first
    time: str | None
    scaler: Scaler  # its means also fill a column's missing first cells
    window: int
    past_change: float
    targets: Values  # changes from the last value, one for each step ahead

    @property
    def form(self) -> Form:
        return Form((self.window, len(self.columns)), self.targets.size)

    @property
    def task(self) -> str:
        return "forecasting"

    def read(self, source: Any, spelling: Spelling, labelled: bool, notes: list[str]) -> Windows:
        """With `labelled`, every window that has a future. Otherwise the one at the very end."""
        table = as_table(source, spelling, self.columns)
        notes += table.notes
        rows, needed = len(table.lines), self.window + labelled * self.targets.size
        if rows < needed:
            raise UserError(f"{table.source} has {rows} rows, and the model needs {needed} or more")
        part = self.part(table, timeline(table, self.time, notes), notes)
        return (
            self.between(part, 0, rows, table.source) if labelled else part.only(np.array([rows]))
        )

    def part(self, table: Table, times: Timeline, notes: list[str]) -> Windows:
        raw = np.stack([table.column(name).numbers[times.order] for name in self.columns], axis=1)
        if missing := np.isnan(raw).sum():
            notes.append(
                f"{missing:,} missing cells repeat the value before them, and are not scored"
            )
        values = carried_forward(raw, self.scaler.mean)
        values[:, 1:] = ((values - self.scaler.mean) / self.scaler.std)[:, 1:]
        horizon = self.targets.size
        return Windows(
            rows=torch.arange(0), key=self.time or "row", keys=times.after(horizon),
            values=torch.from_numpy(values),
            truth=torch.from_numpy(np.append(raw[:, 0], np.full(horizon, np.nan))),
            window=self.window, horizon=horizon,
            past_change=self.past_change, future_change=self.targets.scaler.std[0],
        )  # fmt: skip

    def between(self, part: Windows, start: int, end: int, source: str) -> Windows:
        """The windows whose targets lie from `start` to before `end`, and are not all missing."""
        rows = np.arange(max(start, self.window), end - part.horizon + 1)
        known = np.append(0, (~part.truth.isnan()).cumsum(0))
        if not (rows := rows[known[rows + part.horizon] > known[rows]]).size:
            raise UserError(
                f"{source} has no {self.columns[0]!r} to forecast in rows {start + 1} to {end}"
            )
        return part.only(rows)

    def answers(self, part: Part, rows: Tensor, output: Tensor, lengths: Tensor | None) -> Columns:
        assert isinstance(part, Windows)
        forecast = part.values[-1, 0] + output[0].double() * part.future_change
        steps: Columns = {"steps ahead": np.arange(1, part.horizon + 1)}
        return (
            steps | ({part.key: part.keys} if self.time else {}) | {"prediction": forecast.numpy()}
        )
