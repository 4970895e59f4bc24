"""The user's own table: split three ways, with everything fitted on the training rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from handgrad.datamodules.base import DATA, Data
from handgrad.datamodules.copies import Inputs
from handgrad.datamodules.splitting import Shares, three_ways
from handgrad.errors import require_positive
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.scaling import Scaler
from handgrad.inputs.splits import Split
from handgrad.inputs.tables.column import Column
from handgrad.inputs.tables.giveaways import giveaways
from handgrad.inputs.tables.layout import Layout
from handgrad.inputs.tables.pixels import image_shape
from handgrad.inputs.tables.preparation import TablePreparation, labelled_rows, target_values
from handgrad.inputs.tables.reading import Expected, read_table
from handgrad.inputs.tables.roles import Wishes, assign_roles, target_column
from handgrad.inputs.tables.table import Table
from handgrad.inputs.targets import Classes, Values, infer_task
from handgrad.inputs.text.vocabulary import Vocabulary, count_tokens, tokenise_sentences

COMMON = 0.2  # the share of rows from which `NA` may well be a class


@DATA.register("table")
def load(
    path: str,
    target: str | None = None,
    case: str = "auto",
    layout: Layout | None = None,
    **options: Any,
) -> Data:
    """`layout` is that of an earlier reading of the same file."""
    asked, wishes = FileFormat.taken_from(options), Wishes.taken_from(options)
    target = None if target is None else str(target)
    as_text = [*wishes.categories, *filter(None, [wishes.text])]
    if target and options.get("task") != "regression":
        as_text.append(target)
    table = read_table(path, asked, Expected(target, wishes.columns, as_text, layout))
    table.set_case(case)
    return from_table(table, target, wishes, **options)


def from_table(
    table: Table,
    target: str | None,
    wishes: Wishes,
    *,
    task: str = "auto",
    missing: Sequence[str] | None = None,
    image: str = "auto",
    level: str = "words",
    vocabulary: int = 10_000,
    max_length: int = 512,
    test: np.ndarray | None = None,
    **options: Any,
) -> Data:
    """`test` names the test rows, which are otherwise a random share."""
    require_positive(max_length=max_length)
    answer, notes, shares = target_column(table, target), list[str](), Shares.taken_from(options)
    missing = None if missing is None else list(missing)
    answer.advice = " or, if the column holds labels, set data.task=classification"
    if task == "auto" and (answer.kind != "number" or answer in map(table.find, wishes.categories)):
        task = "classification"
    classes = None
    if (
        task == "classification"
        or infer_task(task, target_values(answer, missing).numpy()) == "classification"
    ):
        classes = _classes(answer, missing)
        notes += answer.label_remarks()
    y = classes.encode(answer.labels, answer.place) if classes else target_values(answer, missing)
    labelled = labelled_rows(table, answer.name, y)
    pool = labelled if test is None else np.setdiff1d(labelled, test)
    inputs = Inputs.of_columns(assign_roles(table, answer, pool, wishes))
    rows = three_ways(
        pool, inputs, table.source, notes, shares, y.numpy() if classes else None, test
    )
    train = rows["train"]

    roles = assign_roles(table, answer, train, wishes)
    targets = classes or Values(Scaler.fit(y, torch.from_numpy(train)))
    shape = image_shape(image, roles)
    preparation = TablePreparation.fit(answer.name, targets, roles, train, shape)
    preparation.missing, preparation.layout = missing, table.decided_layout()
    sentences = None
    if roles.text:
        tokens, lengths = sentences = tokenise_sentences(roles.text.cells(), level, max_length)
        in_training = np.repeat(np.isin(np.arange(len(lengths)), train), lengths)
        counts = count_tokens(tokens.codes[in_training], len(tokens.names))
        preparation.vocabulary = Vocabulary.fit(level, tokens.names, counts, vocabulary)
        preparation.text, preparation.max_length = roles.text.name, max_length
        preparation.longest = int(lengths[train].max())
    whole = preparation.as_split(table, preparation.encode_target(answer), notes, sentences)
    targets.fit(whole.y[train])
    splits: dict[str, Split] = {name: whole.only(chosen) for name, chosen in rows.items()}
    if shape:
        notes.insert(0, f"each row is an image: data.image={'x'.join(map(str, shape))}")
    notes += giveaways(roles, y.numpy(), train)
    summary = [f"{answer.name!r}: {targets.summary(task)}", *table.summary(), *roles.summary()]
    return Data(splits, preparation, summary + notes, **options)


def _classes(answer: Column, missing: list[str] | None) -> Classes:
    if missing is not None:
        answer.missing = {"", *missing}
    elif answer.kind == "text" and "NA" in answer.gaps():
        is_na = answer.equals("NA", slice(None))
        if answer.has_codes_like_na() or is_na.mean() >= COMMON:
            fix = "set data.missing=[] to keep it, or data.missing=[NA] to leave those rows out"
            answer.refuse(is_na, f"may be a class or a missing value: {fix}")
    return Classes.of(answer.labels, f"{answer.source}: the column {answer.name!r}")
