"""A table's columns as features: scaled numbers, one-hot categories, and one text as tokens."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handgrad.errors import UserError
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.files import read_text
from handgrad.inputs.labels import Labels, any_case, places_among
from handgrad.inputs.preparation import Preparation
from handgrad.inputs.scaling import FAR, SAME_UNITS, Scaler, has_other_units
from handgrad.inputs.splits import Records
from handgrad.inputs.tables.categories import encode_levels, fit_levels
from handgrad.inputs.tables.column import Column, Texts
from handgrad.inputs.tables.layout import Layout, Notation
from handgrad.inputs.tables.reading import Expected, read_table
from handgrad.inputs.tables.roles import Roles
from handgrad.inputs.tables.table import Account, Table
from handgrad.inputs.targets import Classes, Values
from handgrad.inputs.text.vocabulary import Tokenised, Vocabulary, tokenise_sentences
from handgrad.models.data_shape import DataShape

MOST_SLOTS = 10_000  # the one-hot width of all category columns together
BLOCK = 2**18  # the numbers that are scaled at a time


@dataclass
class TablePreparation(Preparation, kind="table"):
    """The features are the numbers and dates, a flag for each of `flagged`, then the categories."""

    target: str
    targets: Classes | Values
    numbers: list[str]  # the names of number and date columns
    dates: list[str]  # those of them that are dates, read as seconds
    fills: list[float]  # each one's median, for its missing cells
    flagged: list[str]  # those that had missing cells in training
    scaler: Scaler
    categories: list[str]
    levels: list[list[str]]  # each one's values; "" is a missing cell
    text: str | None = None
    vocabulary: Vocabulary | None = None
    longest: int = 0  # sentence in training
    max_length: int = 0
    image: list[int] = field(default_factory=list)  # the shape, if the numbers are pixels
    missing: list[str] | None = None  # the user's own spellings of a missing target
    layout: Layout = field(default_factory=Layout)

    @staticmethod
    def fit(
        target: str, targets: Classes | Values, roles: Roles, train: np.ndarray, image: list[int]
    ) -> "TablePreparation":
        fills, flagged, scaler = [], [], Scaler([], [])
        for column in roles.numbers:
            values = column.quantities[train]
            missing = np.isnan(values)
            fills.append(_median(values[~missing]))
            if missing.any():
                values[missing] = fills[-1]
                flagged.append(column.name)
            scaler.mean.append(float(values.mean()))
            scaler.std.append(float(values.std()) if values.min() < values.max() else 0.0)
        if image:
            flagged, scaler = [], _by_channel(scaler, channels=image[0])
        scaler.std = [std or 1.0 for std in scaler.std]
        levels = [fit_levels(column, train) for column in roles.categories]
        if (slots := sum(map(len, levels))) > MOST_SLOTS:
            widest = int(np.argmax([len(values) for values in levels]))
            column = roles.categories[widest]
            raise UserError(
                f"{column.source}: the categories need {slots:,} inputs, over the limit of "
                f"{MOST_SLOTS:,}; {column.name!r} has {len(levels[widest]):,} values: add it to "
                "data.ignore"
            )
        return TablePreparation(
            target,
            targets,
            numbers=[column.name for column in roles.numbers],
            dates=[column.name for column in roles.numbers if column.kind == "date"],
            fills=fills,
            flagged=flagged,
            scaler=scaler,
            categories=[column.name for column in roles.categories],
            levels=levels,
            image=image,
        )

    @property
    def inputs(self) -> list[str]:
        return [*self.numbers, *self.categories, *filter(None, [self.text])]

    @property
    def data_shape(self) -> DataShape:
        width = len(self.numbers) + len(self.flagged) + sum(map(len, self.levels))
        if self.vocabulary is None:
            return DataShape(tuple(self.image) or (width,), self.targets.size)
        return DataShape((self.longest,), self.targets.size, self.vocabulary.size, True, width)

    def decisions(self) -> dict[str, Any]:
        keys = {"task": self.task, "image": "x".join(map(str, self.image)) or "none"}
        if not self.layout.names:  # format 1 did not record enough to tell a slip from a choice
            return keys | {"numbers": self.numbers}
        roles = {"columns": self.inputs, "categories": self.categories, "text": self.text}
        return keys | roles | {"target": self.target, "layout": self.layout}

    def read(self, source: Any, asked: FileFormat, labelled: bool, notes: list[str]) -> Records:
        table = None if labelled else self._bare_sentences(source, asked)
        if table is None:
            table = self._table(source, asked)
        if labelled:
            y = self.encode_target(table.column(self.target))
        else:
            y = torch.zeros(len(table.lines))
        split = self.as_split(table, y, notes)
        if labelled:
            split = split.only(labelled_rows(table, self.target, y))
        notes += self._doubts(table, split.numbers.numpy()) + table.remarks(self.layout)
        return split

    def _table(self, source: Any, asked: FileFormat) -> Table:
        labels = {any_case(level) for levels in self.levels for level in levels}
        labels.update(map(any_case, getattr(self.targets, "names", [])))
        as_text = [*self.categories, *filter(None, [self.text]), self.target]
        expected = Expected(self.target, self.inputs, as_text, self.layout, labels)
        return read_table(source, asked, expected)

    def _holds_bare_sentences(self, path: str | Path, asked: FileFormat) -> bool:
        """Without a header, a comma or a space in a sentence could pass for a separator. So the
        file counts as a table only if one of its columns holds targets.
        """
        if self.layout.header:
            if Path(path).suffix.lower() != ".txt":
                return False
            first_line = read_text(path, asked.encoding).partition("\n")[0]
            return not len(first_line.split("\t")) == len(self.layout.names) > 1
        if asked.separator or Path(path).suffix.lower() not in (".txt", ".csv", ".tsv"):
            return False
        try:
            table = self._table(path, asked)
        except UserError:
            return True
        if len(table.columns) == 1:
            return Path(path).suffix.lower() == ".txt"
        if self.target not in table.layout.names:
            return False
        answers = table.column(self.target)
        if isinstance(self.targets, Values):
            return answers.kind not in ("number", "empty")
        cells = [cell for cell in answers.texts.distinct if cell not in answers.gaps()]
        return places_among(self.targets.names, cells).count(None) > len(cells) / 2

    def _bare_sentences(self, source: Any, asked: FileFormat) -> Table | None:
        """A model that reads one text alone also takes a list of texts, or one on each line."""
        if self.text is None or self.inputs != [self.text]:
            return None
        if isinstance(source, str | Path) and self._holds_bare_sentences(source, asked):
            source = read_text(source, asked.encoding).removesuffix("\n").split("\n")
        if not (source and isinstance(source, list) and all(isinstance(s, str) for s in source)):
            return None
        lines = np.arange(1, len(source) + 1)
        column = Column(self.text, Texts.of(source), "the input", lines, asked, Notation())
        return Table("the input", [column], lines, Layout(), Account(len(source)))

    def _doubts(self, table: Table, features: np.ndarray) -> list[str]:
        """What is odd about new rows, given their scaled numbers."""
        empty = [repr(name) for name in self.inputs if table.column(name).kind == "empty"]
        doubts = []
        if empty:
            doubts.append(f"every row lacks {', '.join(empty[:10])}, which the model reads")
        scaled = features[:, : len(self.numbers)]
        if (far := np.abs(scaled) > FAR).any():
            row, place = divmod(int(far.argmax()), far.shape[1])
            doubts.append(
                f"{far.sum():,} numbers lie over {FAR} deviations from their training mean, "
                f"the first in {self.numbers[place]!r} on line {table.lines[row]}: {SAME_UNITS}"
            )
        elif not self.image:
            for name, values in zip(self.numbers, scaled.T, strict=True):
                if name not in self.dates and has_other_units(values):
                    return [*doubts, f"{name!r} is on another scale than in training: {SAME_UNITS}"]
        return doubts

    def encode_target(self, column: Column) -> Tensor:
        """−1 or NaN where it is missing."""
        if isinstance(self.targets, Values):
            return self.targets.scaler(target_values(column, self.missing))
        distinct, codes = column.texts
        gaps = column.gaps() if self.missing is None else {"", *self.missing}
        known = places_among(self.targets.names, distinct)
        absent = [
            place is None and cell in gaps for cell, place in zip(distinct, known, strict=True)
        ]
        names = [cell for cell, is_absent in zip(distinct, absent, strict=True) if not is_absent]
        places = np.where(absent, -1, np.cumsum(np.logical_not(absent)) - 1)
        return self.targets.encode(Labels(names, places[codes]), column.place)

    def as_split(
        self,
        table: Table,
        y: Tensor,
        notes: list[str],
        sentences: tuple[Tokenised, np.ndarray] | None = None,
    ) -> Records:
        slots = sum(map(len, self.levels))
        split = Records(
            rows=torch.arange(len(table.lines)),
            key="line",
            keys=table.lines,
            numbers=self._numbers(table, notes),
            codes=self._codes(table, slots, notes),
            slots=slots,
            y=y,
            image=tuple(self.image),
        )
        if self.text and self.vocabulary:
            tokens, lengths = sentences or tokenise_sentences(
                table.column(self.text).cells(), self.vocabulary.level, self.max_length
            )
            if cut := (lengths == self.max_length).sum():
                notes.append(f"{cut:,} texts end at data.max_length={self.max_length} tokens")
            split.tokens = torch.from_numpy(self.vocabulary.encode(tokens, repr(self.text), notes))
            split.starts = torch.from_numpy(np.cumsum(np.append(0, lengths)))
        return split

    def _numbers(self, table: Table, notes: list[str]) -> Tensor:
        count, dates, flagged = len(self.numbers), set(self.dates), set(self.flagged)
        features = np.empty((len(table.lines), count + len(flagged)), np.float32)
        if not count:
            return torch.from_numpy(features)
        columns = [table.column(name) for name in self.numbers]
        values = [
            c.seconds if name in dates else c.numbers
            for name, c in zip(self.numbers, columns, strict=True)
        ]
        has_flag = np.array([name in flagged for name in self.numbers], bool)
        fills, mean, std = (np.array(v) for v in (self.fills, self.scaler.mean, self.scaler.std))
        filled, size = np.zeros(count, int), max(128, BLOCK // max(count, 1))
        for start in range(0, len(features), size):
            rows = slice(start, start + size)
            block = np.stack([column[rows] for column in values]).T
            missing = np.isnan(block)
            if missing.any():
                block = np.where(missing, fills, block)
                filled += missing.sum(axis=0)
            features[rows, :count] = (block - mean) / std
            features[rows, count:] = missing[:, has_flag]
        if filled.any():
            most = [
                f"{filled[p]:,} in {self.numbers[p]!r}"
                for p in np.argsort(-filled)[:5]
                if filled[p]
            ]
            notes.append(
                f"filled {filled.sum():,} missing numbers with their training medians: "
                + ", ".join(most)
            )
        return torch.from_numpy(features)

    def _codes(self, table: Table, slots: int, notes: list[str]) -> Tensor:
        codes, first = np.empty((len(table.lines), len(self.categories)), np.int32), 0
        for place, (name, levels) in enumerate(zip(self.categories, self.levels, strict=True)):
            found = encode_levels(table.column(name), levels, notes)
            codes[:, place] = np.where(found < 0, slots, first + found)
            first += len(levels)
        return torch.from_numpy(codes)


def target_values(column: Column, missing: list[str] | None) -> Tensor:
    """(rows, 1), with NaN for the gaps and for the user's own spellings of one."""
    if missing:
        distinct, codes = column.texts
        cells = Texts(["" if cell in missing else cell for cell in distinct], codes)
        column = Column(
            column.name, cells, column.source, column.lines, column.asked, column.notation
        )
    return torch.from_numpy(column.numbers)[:, None]


def labelled_rows(table: Table, target: str, y: Tensor) -> np.ndarray:
    """The rows that have a target. The table's account gets the others."""
    known = (~y.isnan().flatten() if y.is_floating_point() else y >= 0).numpy()
    if not known.any():
        raise UserError(f"{table.source}: the column {target!r} is empty")
    column, lacking = table.column(target), np.flatnonzero(~known)
    spellings = ", ".join(sorted({repr(column.cell(row)) for row in lacking[:1000]}))
    table.account.leave_out(f"with no {target!r} ({spellings})", table.lines[lacking])
    return np.flatnonzero(known)


def _median(values: np.ndarray) -> float:
    """Sorts in place, which is several times faster than np.median."""
    values.sort()
    return float((values[(len(values) - 1) // 2] + values[len(values) // 2]) / 2)


def _by_channel(pixels: Scaler, channels: int) -> Scaler:
    """From each pixel's own mean and deviation, those of its whole channel."""
    means, stds = (np.reshape(values, (channels, -1)) for values in (pixels.mean, pixels.std))
    mean = means.mean(axis=1)
    std = np.sqrt((stds**2).mean(axis=1) + means.var(axis=1))
    return Scaler(mean.repeat(means.shape[1]).tolist(), std.repeat(means.shape[1]).tolist())
