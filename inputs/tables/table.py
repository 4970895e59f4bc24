"""A table that has been read, with an account of every row that the file had."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from handgrad.errors import UserError, unknown
from handgrad.inputs.labels import CASES
from handgrad.inputs.tables.column import Column
from handgrad.inputs.tables.header import name_key
from handgrad.inputs.tables.layout import Layout, Notation


@dataclass
class Account:
    """Rows read are rows used plus rows left out."""

    read: int = 0
    left_out: dict[str, list[int]] = field(default_factory=dict)  # their lines, by reason
    titles: int = 0  # the lines above the table, which are no rows of it

    def leave_out(self, reason: str, lines: np.ndarray | list[int]) -> None:
        if len(lines):
            self.left_out.setdefault(reason, []).extend(np.asarray(lines).tolist())

    def summary(self) -> str:
        lost = sum(map(len, self.left_out.values()))
        text = f"rows: {self.read:,} read, {self.read - lost:,} used, {lost:,} left out"
        for reason, lines in self.left_out.items():
            text += f"; {len(lines):,} {reason}, from line {min(lines)}"
        if self.titles:
            text += f"; {self.titles:,} title lines above them"
        return text


@dataclass
class Table:
    source: str  # the file, for messages
    columns: list[Column]  # all of the file's, in its order
    lines: np.ndarray  # where each row starts in the file
    layout: Layout
    account: Account

    def without(self, rows: np.ndarray, reason: str) -> "Table":
        """`rows` is true for those to leave out."""
        if not rows.any():
            return self
        self.account.leave_out(reason, self.lines[rows])
        lines = self.lines[~rows]
        return replace(self, columns=[c.only(~rows, lines) for c in self.columns], lines=lines)

    @cached_property
    def _by_key(self) -> dict[str, list[Column]]:
        columns = defaultdict(list)
        for column in self.columns:
            columns[name_key(column.name)].append(column)
        return dict(columns)

    def column(self, name: str) -> Column:
        found = self._by_key.get(name_key(name), [])
        found = [column for column in found if column.name == name] or found
        if len(found) > 1:
            raise UserError(
                f"{self.source} has {len(found)} columns named {name!r}: rename one or, if the "
                "file has no header, set data.header=false"
            )
        if not found:
            raise UserError(f"{self.source} has no column {name!r}; {self.listing()}")
        return found[0]

    def find(self, word: str | int) -> Column:
        """A column as the user names it: by its name, or else by its position from 1."""
        word = str(word)
        is_position = word.isdecimal() and 1 <= int(word) <= len(self.columns)
        if is_position and name_key(word) not in self._by_key:
            return self.columns[int(word) - 1]
        return self.column(word)

    def set_case(self, case: str) -> None:
        """How labels that differ only in their letter case are treated."""
        if case not in CASES:
            raise unknown("data.case", case, CASES)
        for column in self.columns:
            column.case = case

    def listing(self) -> str:
        """Each column's position, name and first value."""
        entries = []
        for position, column in enumerate(self.columns, start=1):
            if position < 30 or position == len(self.columns):
                name = f" {column.name[:40]!r}" if self.layout.header else ""
                entries.append(f"{position}{name} ({column.cell(0)[:20]!r})")
            elif position == 30:
                entries.append("...")
        encoding = self.columns[0].asked.encoding
        read_as = "" if encoding == "utf-8" else f"read with data.encoding={encoding}, "
        no_header = "" if self.layout.header else "it has no header (data.header=false), and "
        return f"{read_as}{no_header}its columns are {', '.join(entries)}"

    def decided_layout(self) -> Layout:
        """With what reading the columns has shown of their numbers and dates."""
        usual = (Notation(), Notation(decimal=self.layout.decimal))
        notations = [
            replace(column.notation, column=column.name)
            for column in self.columns
            if replace(column.notation, column="") not in usual
        ]
        names = list(self.layout.names)
        while len(names) > 1 and self.is_padding(self.columns[len(names) - 1]):
            names.pop()
        return replace(self.layout, names=names, notations=notations)

    def is_padding(self, column: Column) -> bool:
        """A separator at the end of each row makes a column with no name and no cells."""
        return column.kind == "empty" and column.name == f"column {self.columns.index(column) + 1}"

    def summary(self) -> list[str]:
        return [self.decided_layout().summary(), self.account.summary()]

    def remarks(self, stored: Layout) -> list[str]:
        """For a trained run's new input: only what differs from the expected."""
        now, remarks = self.decided_layout(), []
        orders = {notation.column: notation.date_order for notation in stored.notations}
        pairs = [(now.decimal, stored.decimal)]
        pairs += [(notation.date_order, orders.get(notation.column)) for notation in now.notations]
        has_new_header = bool(now.separator) and now.header and not stored.header
        if has_new_header or any(new and old and new != old for new, old in pairs):
            remarks.append(
                f"{self.source} is not written as the training data was; {now.summary()}"
            )
        if self.account.left_out or self.account.titles:
            remarks.append(self.account.summary())
        return remarks
