"""A table's columns as features: scaled numbers, one-hot categories, and one text as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handgrad.errors import UserError
from handgrad.models.form import Form
from handgrad.readers.columns import Column, label_key
from handgrad.readers.files import Spelling, read_text
from handgrad.readers.table import Table, parse_table, read_table
from handgrad.storage.parts import Records
from handgrad.storage.preparation.base import Preparation
from handgrad.storage.preparation.scaling import FAR, Scaler
from handgrad.storage.preparation.targets import Classes, Values
from handgrad.storage.preparation.vocabulary import Tokenised, Vocabulary, tokenise_sentences


def as_table(source: Any, spelling: Spelling, expected: Sequence[str]) -> Table:
    """A file, or anything that makes a pandas DataFrame."""
    if isinstance(source, str | Path):
        return read_table(source, spelling, expected)
    import pandas as pd

    frame = pd.DataFrame(source)
    text = frame.to_csv(
        index=isinstance(frame.index, pd.DatetimeIndex), na_rep="NA", lineterminator="\n"
    )
    return parse_table(text, "the input", Spelling(decimal="point"), expected)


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

    @property
    def form(self) -> Form:
        width = len(self.numbers) + len(self.flagged) + sum(map(len, self.levels))
        if self.vocabulary is None:
            return Form((width,), self.targets.size)
        return Form((self.longest,), self.targets.size, self.vocabulary.size, True, width)

    def read(self, source: Any, spelling: Spelling, labelled: bool, notes: list[str]) -> Records:
        needed = [*self.numbers, *self.categories, *filter(None, [self.text])]
        lines = None
        if self.text and needed == [self.text] and not labelled:  # bare sentences will do
            if isinstance(source, str | Path) and Path(source).suffix.lower() == ".txt":
                lines = read_text(source, spelling.encoding).removesuffix("\n").split("\n")
            elif isinstance(source, list) and all(isinstance(line, str) for line in source):
                lines = source
        if self.text and lines:
            numbers = np.arange(1, len(lines) + 1)
            column = Column(
                self.text,
                "\0".join(line.replace("\0", " ") for line in lines),
                "the input",
                numbers,
                spelling,
            )
            table = Table("the input", [column], numbers, [])
        else:
            table = as_table(source, spelling, [*needed, self.target])
        notes += table.notes
        y = (
            self.encode_target(table.column(self.target))
            if labelled
            else torch.zeros(len(table.lines))
        )
        part = self.part(table, y, notes)
        if (far := (part.numbers.abs() > FAR).nonzero()).numel():
            row, place = far[0].tolist()
            notes.append(
                f"{len(far):,} numbers lie over {FAR} deviations from their training "
                "mean, the first in "
                f"{self.numbers[place]!r} on line {table.lines[row]}: are the units the same?"
            )
        return (
            part.only(self.labelled_rows(table.column(self.target), y, notes)) if labelled else part
        )

    def encode_target(self, column: Column) -> Tensor:
        if isinstance(self.targets, Classes):
            return self.targets.encode(column.labels, column.place)
        return self.targets.scaler(torch.from_numpy(column.numbers)[:, None])

    @staticmethod
    def labelled_rows(column: Column, y: Tensor, notes: list[str]) -> np.ndarray:
        known = (~y.isnan().flatten() if y.is_floating_point() else y >= 0).numpy()
        if not known.any():
            raise UserError(f"{column.source}: the column {column.name!r} is empty")
        if not known.all():
            first = column.lines[known.argmin()]
            notes.append(
                f"left out {(~known).sum():,} rows with no {column.name!r}, from line {first}"
            )
        return np.flatnonzero(known)

    def part(
        self, table: Table, y: Tensor, notes: list[str],
        sentences: tuple[Tokenised, np.ndarray] | None = None,
    ) -> Records:  # fmt: skip
        rows = len(table.lines)
        slots = sum(map(len, self.levels))
        part = Records(
            rows=torch.arange(rows), key="line", keys=table.lines, y=y, slots=slots,
            numbers=self._numbers(table, notes), codes=self._codes(table, slots, notes),
        )  # fmt: skip
        if self.text and self.vocabulary:
            cells = table.column(self.text).cells()
            tokens, lengths = sentences or tokenise_sentences(
                cells, self.vocabulary.level, self.max_length
            )
            if cut := (lengths == self.max_length).sum():
                notes.append(f"{cut:,} texts end at data.max_length={self.max_length} tokens")
            part.tokens = torch.from_numpy(self.vocabulary.encode(tokens, repr(self.text), notes))
            part.starts = torch.from_numpy(np.cumsum(np.append(0, lengths)))
        return part

    def _numbers(self, table: Table, notes: list[str]) -> Tensor:
        features = np.empty((len(table.lines), len(self.numbers) + len(self.flagged)), np.float32)
        flags, filled = iter(range(len(self.numbers), features.shape[1])), 0
        for place, name in enumerate(self.numbers):
            column = table.column(name)
            values = column.seconds if name in self.dates else column.numbers
            missing = np.isnan(values)
            values = np.where(missing, self.fills[place], values)
            features[:, place] = (values - self.scaler.mean[place]) / self.scaler.std[place]
            filled += missing.sum()
            if name in self.flagged:
                features[:, next(flags)] = missing
        if filled:
            notes.append(f"filled {filled:,} missing numbers with their training medians")
        return torch.from_numpy(features)

    def _codes(self, table: Table, slots: int, notes: list[str]) -> Tensor:
        codes, first = np.empty((len(table.lines), len(self.categories)), np.int32), 0
        for place, (name, levels) in enumerate(zip(self.categories, self.levels, strict=True)):
            names, found = table.column(name).labels
            known = {level: slot for slot, level in enumerate(levels, start=first)}
            codes[:, place] = np.array([known.get(label_key(n), slots) for n in [*names, ""]])[
                found
            ]
            if (unseen := (codes[:, place] == slots) & (found >= 0)).any():
                row = unseen.argmax()
                notes.append(
                    f"{unseen.sum():,} values of {name!r} were not in training, such as "
                    f"{names[found[row]]!r} on line {table.lines[row]}; they count as no category"
                )
            first += len(levels)
        return torch.from_numpy(codes)
