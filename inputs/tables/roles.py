"""What each column of a table is for, judged on the training rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from handgrad.errors import UserError
from handgrad.inputs.file_format import Keys
from handgrad.inputs.tables.column import Column
from handgrad.inputs.tables.header import SENTENCE, name_key
from handgrad.inputs.tables.table import Table
from handgrad.inputs.text.vocabulary import tokenise_sentences

ID_NAME = re.compile(r"(?i:^(row_?id|index|unnamed: ?0|column 1)$|(^|[ _])id$)|I[Dd]$")
FEWEST_IDS = 10  # fewer values may rise by chance
IDENTIFIES_ROWS = "it identifies the rows; see data.numbers"


@dataclass
class Wishes(Keys):
    """The user's settings for the columns."""

    columns: Sequence[str] = ()  # the only inputs, in their order
    numbers: Sequence[str] = ()
    categories: Sequence[str] = ()
    text: str | None = None
    ignore: Sequence[str] = ()

    def candidates(self, table: Table, taken: Sequence[Column]) -> list[Column]:
        """The columns that may be inputs. By default they go in the order of their names."""
        named = [table.find(word) for word in (*self.numbers, *self.categories, *self.columns)]
        ignored = {table.find(word) for word in self.ignore}
        for column in ignored.intersection(named):
            raise UserError(f"{column.name!r} is named as an input, and also in data.ignore")
        if self.columns:
            columns = list(dict.fromkeys([*map(table.find, self.columns), *named]))
        else:
            columns = sorted(table.columns, key=lambda column: natural_order(column.name))
        return [column for column in columns if column not in ignored and column not in taken]


@dataclass
class Roles:
    numbers: list[Column] = field(default_factory=list)  # dates too
    categories: list[Column] = field(default_factory=list)
    text: Column | None = None
    unused: dict[str, str] = field(default_factory=dict)  # why, by name

    def summary(self) -> list[str]:
        groups = {
            "numbers": [column.name for column in self.numbers if column.kind != "date"],
            "dates": [column.name for column in self.numbers if column.kind == "date"],
            "categories": [f"{c.name} ({len(c.labels.names)})" for c in self.categories],
            "text": [self.text.name] if self.text else [],
        }
        for name, reason in self.unused.items():
            groups.setdefault(f"not used ({reason})", []).append(name)
        lines = []
        for role, names in groups.items():
            more = f" and {len(names) - 30:,} more" if len(names) > 30 else ""
            if names:
                lines.append(f"{role}: {', '.join(names[:30])}{more}")
        return lines + [line for column in self.categories for line in column.label_remarks()][:10]


def natural_order(name: str) -> list[tuple[str, float]]:
    """`t2` comes before `t10`."""
    pieces = [*re.split(r"(\d+(?:\.\d+)?)", name), "-1"]
    words, numbers = pieces[::2], pieces[1::2]
    return [(name_key(w).strip("_.-"), float(n)) for w, n in zip(words, numbers, strict=True)]


def target_column(table: Table, word: str | None) -> Column:
    if word is None:
        raise UserError(
            f"set data.target to the column to predict in {table.source}; {table.listing()}"
        )
    return table.find(word)


def assign_roles(table: Table, target: Column, train: np.ndarray, wishes: Wishes) -> Roles:
    roles = Roles(text=table.find(wishes.text) if wishes.text else None)
    if roles.text is target:
        raise UserError("data.text and data.target must be different columns")
    numbers, categories = (
        {*map(table.find, words)} for words in (wishes.numbers, wishes.categories)
    )
    varied = []
    for column in wishes.candidates(table, taken=[target, *filter(None, [roles.text])]):
        if column in categories:
            role = "category"
        elif column in numbers:
            role = number_role(column, train, is_wanted=True)
        elif column.kind in ("number", "date"):
            role = number_role(column, train, is_wanted=bool(wishes.columns))
        else:
            role = label_role(column, train)
        if role == "number":
            roles.numbers.append(column)
        elif role == "category":
            roles.categories.append(column)
        elif role == "varied":
            varied.append(column)
        elif not table.is_padding(column):
            roles.unused[column.name] = role

    in_order = [name for name, reason in roles.unused.items() if reason == IDENTIFIES_ROWS]
    is_only_input = len(in_order) == 1 and not (roles.numbers or roles.categories or varied)
    if is_only_input and not roles.text and not ID_NAME.search(in_order[0]):
        roles.numbers.append(table.column(in_order[0]))  # such as a dose, in rising steps
        del roles.unused[in_order[0]]

    longest = max(varied, key=_words, default=None)
    nothing_else = not roles.numbers and not roles.categories
    if longest and not roles.text and (nothing_else or _words(longest) >= SENTENCE):
        roles.text = longest
    for column in varied:
        if column is not roles.text:
            roles.unused[column.name] = "values seldom repeat; see data.text and data.categories"
    if nothing_else and not roles.text:
        reasons = "; ".join(roles.summary()) or table.listing()
        raise UserError(f"{table.source} has no column to learn {target.name!r} from; {reasons}")
    for used in roles.numbers + roles.categories:
        table.column(used.name)  # refuses a name that two columns have
    return roles


def number_role(column: Column, train: np.ndarray, is_wanted: bool) -> str:
    """`number`, or why the column is of no use."""
    column.advice = " or, if the column holds labels, add it to data.categories"
    missing = np.isnan(column.quantities)
    if missing.any() and missing[train].all():
        return "empty in training"
    if not is_wanted and column.kind == "number" and identifies_rows(column):
        return IDENTIFIES_ROWS
    return "number"


def label_role(column: Column, train: np.ndarray) -> str:
    """`category`, `varied`, or why the column is of no use."""
    if column.kind == "empty":
        return "empty"
    codes = column.labels.codes[train]
    different = np.count_nonzero(np.bincount(codes + 1))
    if different == 1:
        return "one value"
    if different > 20 and (2 * different > (codes >= 0).sum() or _words(column) >= SENTENCE):
        return "varied"
    return "category"


def identifies_rows(column: Column) -> bool:
    """In a file sorted by its target, such a column would give the answer away."""
    values = column.numbers
    if (missing := np.isnan(values)).any() and missing.mean() < 0.1:
        values = values[~missing]
    for some in (values[:100], values):  # the first few settle most columns
        if len(some) < FEWEST_IDS or (some % 1 != 0).any() or len(np.unique(some)) < len(some):
            return False
    steps = np.diff(values)
    in_order = (steps > 0).all() or (steps < 0).all()
    shuffled_count = np.ptp(values) == len(values) - 1
    return bool(in_order or shuffled_count or ID_NAME.search(column.name))


def _words(column: Column) -> float:
    sample = column.labels.names[:200]
    if all(name.isascii() and " " not in name for name in sample):
        return 1  # a code or an address, whatever marks it has
    tokens, _ = tokenise_sentences(sample, "words", 1000)
    return sum(tokens.names[code][:1].isalpha() for code in tokens.codes) / len(sample)
