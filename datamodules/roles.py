"""What each column of a table is for, judged on the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from handgrad.errors import UserError
from handgrad.readers.columns import Column
from handgrad.readers.table import Table, name_key
from handgrad.storage.preparation.vocabulary import tokenise_sentences

SENTENCE = 5  # words, on average; names and addresses are shorter
IDENTIFIERS = ("id", "rowid", "index", "unnamed:0")


@dataclass
class Roles:
    numbers: list[Column] = field(default_factory=list)  # dates too
    categories: list[Column] = field(default_factory=list)
    text: Column | None = None
    unused: dict[str, str] = field(default_factory=dict)  # why, by name

    def raw_inputs(self) -> np.ndarray:
        """(rows, columns). Two rows are equal here if a model could not tell them apart."""
        numbers = [c.quantities for c in self.numbers]
        labels = [c.labels.codes for c in (*self.categories, self.text) if c]
        return np.stack([*numbers, *labels], axis=1)

    def summary(self) -> list[str]:
        groups = {
            "numbers": [column.name for column in self.numbers if column.kind != "date"],
            "dates": [column.name for column in self.numbers if column.kind == "date"],
            "categories": [f"{c.name} ({len(c.labels.names)})" for c in self.categories],
            "text": [self.text.name] if self.text else [],
        }
        for name, reason in self.unused.items():
            groups.setdefault(f"not used ({reason})", []).append(name)
        return [
            f"{role}: {', '.join(names[:30])}"
            + (f" and {len(names) - 30} more" if names[30:] else "")
            for role, names in groups.items()
            if names
        ]


def target_column(table: Table, name: str | None) -> Column:
    if name is None:
        raise UserError(
            f"set data.target to the column to predict in {table.source}; {table.listing()}"
        )
    return table.column(name)


def assign_roles(
    table: Table, target: Column, train: np.ndarray, text: str | None = None,
    categories: Sequence[str] = (), ignore: Sequence[str] = (),
) -> Roles:  # fmt: skip
    """Features go in the order of their names, so the order of the file's columns is no matter."""
    roles = Roles(text=table.column(text) if text else None)
    if roles.text is target:
        raise UserError("data.text and data.target must be different columns")
    forced, ignored = ([table.column(name) for name in names] for names in (categories, ignore))
    unique: list[Column] = []
    for column in sorted(table.columns, key=lambda column: name_key(column.name)):
        if column is target or column is roles.text or column in ignored:
            continue
        if column in forced:
            roles.categories.append(column)
        elif column.kind in ("number", "date"):
            if np.isnan(column.quantities[train]).all():
                roles.unused[column.name] = "empty in training"
            elif column.kind == "number" and _identifies(column):
                roles.unused[column.name] = "it numbers the rows"
            else:
                roles.numbers.append(column)
        elif column.kind == "empty":
            roles.unused[column.name] = "empty"
        else:
            codes = column.labels.codes[train]
            different = len(np.unique(codes))
            varied = different > 20 and (
                2 * different > (codes >= 0).sum() or _words(column) >= SENTENCE
            )
            if different == 1:
                roles.unused[column.name] = "one value"
            else:
                (unique if varied else roles.categories).append(column)
    longest = max(unique, key=_words, default=None)
    if (
        not roles.text
        and longest
        and (_words(longest) >= SENTENCE or not roles.numbers + roles.categories)
    ):
        roles.text = longest
    roles.unused |= {
        c.name: "values seldom repeat; see data.text" for c in unique if c is not roles.text
    }
    if not (roles.numbers or roles.categories or roles.text):
        raise UserError(
            f"{table.source} has no column to learn {target.name!r} from; {table.listing()}"
        )
    for used in roles.numbers + roles.categories:
        table.column(used.name)  # refuses a name that two columns have
    return roles


def _identifies(column: Column) -> bool:
    """In a file sorted by its target, a row number would give the answer away."""
    steps = np.diff(column.numbers)
    named = name_key(column.name) in IDENTIFIERS or column.name.lower().endswith(("_id", " id"))
    named = named or column.name.endswith(("Id", "ID")) or column.name == "column 1"
    counts = (steps == 1).all() and column.numbers[0] in (0, 1)
    return bool(counts or (named and len(np.unique(column.numbers)) == len(column.numbers)))


def _words(column: Column) -> float:
    sample = column.labels.names[:200]
    if all(name.isascii() and " " not in name for name in sample):
        return 1  # a code or an address, whatever marks it has
    tokens, _ = tokenise_sentences(sample, "words", 1000)
    return sum(tokens.names[code][:1].isalpha() for code in tokens.codes) / len(sample)
