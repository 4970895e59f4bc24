"""One or many series in time order, cut into windows for forecasting."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handgrad.errors import UserError
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.labels import places_among
from handgrad.inputs.preparation import Columns, Preparation
from handgrad.inputs.scaling import SAME_UNITS, Scaler, has_other_units
from handgrad.inputs.series.history import Ending, Scale, Series, carried_forward, usual_change
from handgrad.inputs.series.seasons import seasonal_error
from handgrad.inputs.series.timeline import Grouping, Timeline, find_time, next_times, timeline
from handgrad.inputs.splits import Split, Windows
from handgrad.inputs.tables.categories import encode_levels
from handgrad.inputs.tables.layout import Layout
from handgrad.inputs.tables.reading import Expected, read_table
from handgrad.inputs.tables.table import Table
from handgrad.inputs.targets import Values
from handgrad.models.data_shape import DataShape

OTHER_UNITS = 8  # new data whose changes are this many times larger or smaller


@dataclass
class SeriesPreparation(Preparation, kind="series"):
    """`scaler`, `past_change` and `targets` scale a single series. Groups have `scales` instead."""

    columns: list[str]  # of numbers, the target first
    time: str | None
    scaler: Scaler
    window: int
    past_change: float
    targets: Values  # changes from the last value, one for each step ahead
    time_parts: list[str] | None = None  # columns that complete the time; None if not recorded
    categories: list[str] = field(default_factory=list)
    category_levels: list[list[str]] = field(default_factory=list)
    group: str | None = None
    scales: list[Scale] = field(default_factory=list)
    season: int | None = None
    season_has_trend: bool = False
    layout: Layout = field(default_factory=Layout)
    endings: list[Ending] = field(default_factory=list, compare=False)

    @property
    def inputs(self) -> list[str]:
        return [*self.columns, *self.categories]

    @property
    def data_shape(self) -> DataShape:
        features = len(self.columns) + sum(map(len, self.category_levels))
        return DataShape((self.window, features), self.targets.size)

    @property
    def task(self) -> str:
        return "forecasting"

    def decisions(self) -> dict[str, Any]:
        keys = {"columns": self.inputs, "categories": self.categories, "window": self.window}
        if self.layout.names:
            return keys | {
                "target": self.columns[0],
                "time": self.time or "none",
                "layout": self.layout,
            }
        plausible = self.time and len(self.time) > 1 and self.time != self.columns[0]
        return keys | {"time": self.time} if plausible else keys  # format 1 took any `t` or `time`

    def baselines(self, split: Split) -> dict[str, float]:
        assert isinstance(split, Windows)
        if self.season is None:
            return {}
        return {"baseline_seasonal_mae": seasonal_error(split, self.season, self.season_has_trend)}

    def for_export(self) -> dict[str, Any]:
        """Without the rows of the user's data."""
        return {key: value for key, value in self.plain().items() if key != "endings"}

    def read(self, source: Any, asked: FileFormat, labelled: bool, notes: list[str]) -> Windows:
        """With `labelled`, every window that has a future. Otherwise each series' very last."""
        labels = [*self.categories, *filter(None, [self.group])]
        others = [*self.columns[1:], *labels, *filter(None, [self.time]), *(self.time_parts or [])]
        table = read_table(source, asked, Expected(self.columns[0], others, labels, self.layout))
        times = self._timeline(table, notes)
        found = self._continued(self.series(table, times, notes), notes)
        needed = self.window + labelled * self.targets.size
        usable = [s for s in found if len(s.times) >= needed and not np.isnan(s.values[:, 0]).all()]
        if not usable:
            raise UserError(self._too_short(table, found, needed))
        for name in sorted({s.name for s in found} - {s.name for s in usable}):
            reason = f"in series with under {needed} rows or no target"
            table.account.leave_out(reason, table.lines[times.order[times.spans[name]]])
        scales = self._scales_of(usable, labelled, notes)
        notes += self._doubts(usable, scales) + table.remarks(self.layout)
        whole = self.windows(usable, scales)
        if labelled:
            spans = [(s.remembered, len(s.times)) for s in usable]
            return self.between(whole, spans, table.source)
        ends = whole.edges[1:]
        whole.keys = [(s.name, next_times(s.times, times.are_dates, whole.horizon)) for s in usable]
        return whole.only(ends)

    def _timeline(self, table: Table, notes: list[str]) -> Timeline:
        grouping = Grouping.of(table, table.column(self.group) if self.group else None)
        trained = [scale.name for scale in self.scales]
        for place, known in enumerate(places_among(trained, grouping.names)):
            if known is not None and trained[known] not in grouping.names:
                grouping.names[place] = trained[known]
        time = [table.column(name) for name in filter(None, [self.time, *(self.time_parts or [])])]
        if time and self.time_parts is None:
            time = find_time(table, time[0].name, [table.column(self.columns[0])], grouping.codes)
        return timeline(table, time, grouping, notes, in_training=False)

    def series(self, table: Table, times: Timeline, notes: list[str]) -> list[Series]:
        numbers = np.stack([table.column(name).numbers[times.order] for name in self.columns], 1)
        for name, missing in zip(self.columns, np.isnan(numbers).sum(axis=0), strict=True):
            if missing == len(numbers):
                notes.append(f"every row lacks {name!r}, which the model reads")
            elif missing:
                unscored = ", and are not scored" if name == self.columns[0] else ""
                notes.append(
                    f"{missing:,} missing cells of {name!r} repeat the value before them{unscored}"
                )
        one_hots = [
            encode_levels(table.column(name), levels, notes)[times.order, None]
            == np.arange(len(levels))
            for name, levels in zip(self.categories, self.category_levels, strict=True)
        ]
        values = np.hstack([numbers, *one_hots])
        return [Series(name, times.times[span], values[span]) for name, span in times.spans.items()]

    def _continued(self, found: list[Series], notes: list[str]) -> list[Series]:
        endings = {ending.name: ending for ending in self.endings}
        found = [endings[s.name].before(s) if s.name in endings else s for s in found]
        if any(0 < len(s.times) - s.remembered < self.window for s in found if s.remembered):
            notes.append("the rows go on from the training file, whose last rows are read first")
        return found

    def _too_short(self, table: Table, found: list[Series], needed: int) -> str:
        longest = max(len(series.times) for series in found)
        if longest >= needed:
            return f"{table.source}: the column {self.columns[0]!r} is empty"
        other_way = ", unless they go on where the training file ended" if self.endings else ""
        return f"{table.source} has {longest} rows, and the model needs {needed} or more{other_way}"

    def scales_by_name(self) -> dict[str, Scale]:
        single = Scale("", self.scaler, self.past_change, self.targets.scaler.std[0])
        return {scale.name: scale for scale in self.scales or [single]}

    def _scales_of(self, found: list[Series], labelled: bool, notes: list[str]) -> list[Scale]:
        """A new series is scaled by those of its own rows that are not scored."""
        scales = self.scales_by_name()
        new = [series for series in found if series.name not in scales]
        for name, _, values, _ in new:
            past = values[: self.window if labelled else None, : len(self.columns)]
            scales[name] = Scale.fit(name, past, self.window, self.targets.size)
        if new:
            notes.append(f"{len(new):,} series were not in training, such as {new[0].name!r}")
        return [scales[series.name] for series in found]

    def _doubts(self, found: list[Series], scales: list[Scale]) -> list[str]:
        for series, scale in zip(found, scales, strict=True):
            mean, std = scale.scaler.mean, scale.scaler.std
            numbers = series.values[:, : len(self.columns)]
            scaled = ((numbers - mean) / std)[series.remembered :]
            odd = [has_other_units(values[~np.isnan(values)]) for values in scaled.T]
            y = carried_forward(numbers[:, :1], mean[:1])[:, 0]
            ratio = usual_change(y, self.window) / scale.past_change
            if np.ptp(y) > 0 and not 1 / OTHER_UNITS < ratio < OTHER_UNITS:
                odd[0] = True
            if any(odd):
                where = f" of {series.name!r}" if series.name else ""
                name = self.columns[odd.index(True)]
                return [f"{name!r}{where} is on another scale than in training: {SAME_UNITS}"]
        return []

    def windows(self, found: Sequence[Series], scales: Sequence[Scale]) -> Windows:
        """The series end to end, with no rows chosen yet."""
        count, horizon, pieces = len(self.columns), self.targets.size, []
        for series, scale in zip(found, scales, strict=True):
            mean, std = scale.scaler.mean, scale.scaler.std
            values = series.values.copy()
            values[:, :count] = carried_forward(values[:, :count], mean)
            values[:, 1:count] = ((values[:, :count] - mean) / std)[:, 1:]
            pieces.append(values)
        lengths = [len(values) for values in pieces]
        changes = [(scale.past_change, scale.future_change) for scale in scales]
        truth = [*(series.values[:, 0] for series in found), np.full(horizon, np.nan)]
        return Windows(
            rows=torch.arange(0),
            values=torch.from_numpy(np.concatenate(pieces)),
            truth=torch.from_numpy(np.concatenate(truth)),
            usual_changes=torch.from_numpy(np.repeat(changes, lengths, axis=0)),
            edges=np.cumsum([0, *lengths]),
            window=self.window,
            horizon=horizon,
        )

    def between(self, split: Windows, spans: Sequence[tuple[int, int]], source: str) -> Windows:
        """The windows whose targets lie within each series' span, and are not all missing."""
        pieces = [
            first + np.arange(max(start, self.window), end - split.horizon + 1)
            for first, (start, end) in zip(split.edges, spans, strict=False)
        ]
        rows, known = np.concatenate(pieces), np.append(0, (~split.truth.isnan()).cumsum(0))
        if not (rows := rows[known[rows + split.horizon] > known[rows]]).size:
            start, end = spans[0]
            raise UserError(
                f"{source} has no {split.horizon} values of {self.columns[0]!r} to forecast "
                f"in rows {start + 1} to {end}"
            )
        return split.only(rows)

    def answers(
        self, split: Split, rows: Tensor, output: Tensor, lengths: Tensor | None
    ) -> Columns:
        assert isinstance(split, Windows)
        last, unit = split.values[rows - 1, :1], split.usual_changes[rows - 1, 1:]
        forecast = last + output.double() * unit  # (series, horizon)
        series = torch.from_numpy(np.searchsorted(split.edges, rows.numpy()) - 1)
        names, times = zip(*split.keys_of(series), strict=True)
        columns: Columns = {}
        if self.group:
            columns[self.group] = [name for name in names for _ in range(split.horizon)]
        columns["steps ahead"] = np.tile(np.arange(1, split.horizon + 1), len(rows))
        if self.time:
            columns[self.time] = [time for following in times for time in following]
        return columns | {"prediction": forecast.flatten().numpy()}
