"""The user's own table: decides what each column is, and fits it on the training rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from handgrad.datamodules.base import DATA, Data
from handgrad.datamodules.roles import Roles, assign_roles, target_column
from handgrad.datamodules.splits import three_ways
from handgrad.errors import UserError, require_positive
from handgrad.readers.columns import Column, label_key
from handgrad.readers.files import Spelling
from handgrad.readers.table import Table, read_table
from handgrad.storage.parts import Part
from handgrad.storage.preparation import TablePreparation
from handgrad.storage.preparation.scaling import Scaler
from handgrad.storage.preparation.targets import Classes, Values, infer_task
from handgrad.storage.preparation.vocabulary import Vocabulary, tokenise_sentences

MOST_SLOTS = 10_000  # the one-hot width of all category columns together


@DATA.register("table")
def load(
    path: str, target: str | None = None, encoding: str = "utf-8", decimal: str | None = None,
    date_order: str | None = None, **options: Any,
) -> Data:  # fmt: skip
    table = read_table(path, Spelling(encoding, decimal, date_order), [target] if target else [])
    return from_table(table, target, **options)


def from_table(
    table: Table, target: str | None, *, task: str = "auto", text: str | None = None,
    categories: Sequence[str] = (), ignore: Sequence[str] = (), level: str = "words",
    vocabulary: int = 10_000, max_length: int = 512, test_fraction: float = 0.2,
    val_fraction: float = 0.1, split_seed: int = 0, test: np.ndarray | None = None,
    **options: Any,
) -> Data:  # fmt: skip
    """`test` names the test rows, which are otherwise a random share."""
    require_positive(max_length=max_length)
    answer, notes = target_column(table, target), table.notes
    if task == "auto" and (answer.kind != "number" or answer in map(table.column, categories)):
        task = "classification"
    classes = None
    if task == "classification" or infer_task(task, answer.numbers) == "classification":
        classes = Classes.of(answer.labels, f"{table.source}: the column {answer.name!r}")
    y = (
        classes.encode(answer.labels, answer.place)
        if classes
        else torch.from_numpy(answer.numbers)[:, None]
    )
    labelled = TablePreparation.labelled_rows(answer, y, notes)
    pool = labelled if test is None else np.setdiff1d(labelled, test)
    by_class = y.numpy() if classes else None
    inputs = assign_roles(table, answer, pool, text, categories, ignore).raw_inputs()[pool]
    rows = three_ways(
        pool, inputs, table.source, notes, test_fraction, val_fraction, split_seed, by_class, test
    )
    train = rows["train"]

    roles = assign_roles(table, answer, train, text, categories, ignore)
    targets = classes or Values(Scaler.fit(y, torch.from_numpy(train)))
    preparation = _fit(answer.name, targets, roles, train)
    sentences = None
    if roles.text:
        tokens, lengths = sentences = tokenise_sentences(roles.text.cells(), level, max_length)
        in_training = np.repeat(np.isin(np.arange(len(lengths)), train), lengths)
        counts = tokens.counts(tokens.codes[in_training])
        preparation.vocabulary = Vocabulary.fit(level, tokens.names, counts, vocabulary)
        preparation.text, preparation.max_length = roles.text.name, max_length
        preparation.longest = int(lengths[train].max())
    whole = preparation.part(table, preparation.encode_target(answer), notes, sentences)
    targets.fit(whole.y[train])
    parts: dict[str, Part] = {name: whole.only(chosen) for name, chosen in rows.items()}
    notes = [f"{answer.name!r}: {targets.summary(task)}", *roles.summary(), *notes]
    return Data(parts, preparation, notes, **options)


def _fit(
    target: str, targets: Classes | Values, roles: Roles, train: np.ndarray
) -> TablePreparation:
    fills, flagged, scaler = [], [], Scaler([], [])
    for column in roles.numbers:
        values = column.quantities[train]
        fills.append(float(np.nanmedian(values)))
        flagged += [column.name] if np.isnan(values).any() else []
        values = np.nan_to_num(values, nan=fills[-1])
        scaler.mean.append(float(values.mean()))
        scaler.std.append(float(values.std()) if np.ptp(values) else 1.0)
    levels = [_levels(column, train) for column in roles.categories]
    if (slots := sum(map(len, levels))) > MOST_SLOTS:
        widest, most = max(
            zip(roles.categories, levels, strict=True), key=lambda pair: len(pair[1])
        )
        raise UserError(
            f"{widest.source}: the categories need {slots:,} inputs, over the limit of "
            f"{MOST_SLOTS:,}; "
            f"{widest.name!r} has {len(most):,} values: add it to data.ignore"
        )
    return TablePreparation(
        target, targets, [column.name for column in roles.numbers],
        [column.name for column in roles.numbers if column.kind == "date"], fills, flagged, scaler,
        [column.name for column in roles.categories], levels,
    )  # fmt: skip


def _levels(column: Column, train: np.ndarray) -> list[str]:
    names, codes = column.labels
    return sorted(label_key(names[code]) if code >= 0 else "" for code in np.unique(codes[train]))
