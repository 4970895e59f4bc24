"""A table gives the clean file's examples however it was saved, or a message with the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from handgrad.errors import UserError
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.tables.numbers import parse_number
from handgrad.inputs.tables.reading import Expected, read_table
from samples import load, noted, plants, reviews

CLEAN = plants()
TEXT = CLEAN.to_csv(index=False)
HEADER, *ROWS = TEXT.splitlines()


def changed(column, change, frame=CLEAN, **options):
    return frame.assign(**{column: frame[column].map(change)}).to_csv(index=False, **options)


def with_cell(column, value, row=3):
    frame = CLEAN.astype(object)
    frame.loc[row, column] = value
    return frame.to_csv(index=False)


def dates(spelling):
    return changed("sown", lambda day: pd.Timestamp(day).strftime(spelling))


SAME = {
    "byte-order mark, CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "semicolons, decimal commas": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "commas, decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "thousands commas": changed("mass", "{:,}".format),
    "thousands points": changed("mass", lambda m: f"{m:,}".replace(",", "."), sep=";", decimal=","),
    "currency": changed("mass", "${:,}.00".format),
    "title": "Plants, by kind\nExported,2024\n\n" + TEXT,
    "title padded by a spreadsheet": "Plants,,,,\n,,,,\n" + TEXT,
    "sep line": "sep=,\n" + TEXT,
    "spaces": TEXT.replace(",", " , "),
    "empty rows": TEXT.replace("\n", "\n\n,,,,\n", 5),
    "empty column": TEXT.replace("\n", ",\n"),
    "header's case": TEXT.replace(HEADER, "KIND,Leaf_Length,Mass ,SOIL,Sown"),
    "header repeated": "\n".join([HEADER, *ROWS[:50], HEADER, *ROWS[50:]]),
    "label's case": with_cell("kind", "FERN."),
    "accent apart": TEXT.replace("É", "E\u0301", 3),
    "total": TEXT + "Total,1800,468000,,\n",
    "bare sums": TEXT + f",{CLEAN['leaf length'].sum():.2f},{CLEAN['mass'].sum()},,\n",
    "remark": TEXT + "\nSource: the garden\n",
    "R's row names": "\n".join([HEADER, *(f'"{n + 1}",{row}' for n, row in enumerate(ROWS))]),
    "runs of spaces": CLEAN.to_csv(index=False, sep=" ")
    .replace(" ", "   ")
    .replace("f   l", "f l"),
    "a title with the target's name": "kind\n" + TEXT,
    "row numbers": CLEAN.to_csv(),
    "column order": CLEAN.iloc[:, ::-1].to_csv(index=False),
    **{
        spelling: dates(spelling)
        for spelling in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y", "%Y/%m/%d", "%y/%m/%d")
    },
}


@pytest.mark.parametrize("spelling", SAME)
def test_the_same_examples(spelling):
    assert load(SAME[spelling]).fingerprint == load(TEXT).fingerprint


def test_the_features_are_what_pandas_and_the_training_rows_give():
    frame = CLEAN.copy()
    frame.loc[::7, "mass"] = np.nan
    data = load(frame.to_csv(index=False, na_rep=" NA"), ignore=["sown", "leaf length"])
    train, val, test = (data.splits[name].rows.numpy() for name in ("train", "val", "test"))
    assert sorted([*train, *val, *test]) == list(range(120))
    assert CLEAN["kind"][load(TEXT).splits["test"].rows.numpy()].value_counts().tolist() == [
        8,
        8,
        8,
    ]
    mass = frame["mass"].fillna(frame["mass"][train].median())
    scaled = (mass - mass[train].mean()) / mass[train].std(ddof=0)
    wanted = np.c_[scaled, frame["mass"].isna(), pd.get_dummies(frame["soil"])].astype("f4")
    x, y = data.splits["test"].take(torch.from_numpy(test))
    np.testing.assert_allclose(x, wanted[test], atol=1e-6)
    assert [data.preparation.targets.names[code] for code in y] == list(frame["kind"][test])


REFUSED = {
    "t.csv is empty": "\n \n",
    "no rows below its header": HEADER,
    "has 4 examples": "\n".join([HEADER, *ROWS[:4]]),
    r"no column 'kind'; its columns are 1 'type' \('Fern'\), 2 'leaf length'": TEXT.replace(
        "kind", "type"
    ),
    "only 'Fern'": changed("kind", lambda _: "Fern"),
    "line 5, column 'mass': 'heavy' is not a number": with_cell("mass", "heavy"),
    "line 5, column 'mass': '#DIV/0!'": with_cell("mass", "#DIV/0!"),
    "line 5, column 'mass': 'inf' is beyond": with_cell("mass", "inf"),
    "line 2, column 'mass': '.* g' is not a number": changed("mass", "{} g".format),
    "line 5, column 'sown': '2020-13-01' is not a date": with_cell("sown", "2020-13-01"),
    "line 3: this row has 6 cells": TEXT.replace(ROWS[1], ROWS[1] + ",x"),
    "line 3: this row has 2 cells": TEXT.replace(ROWS[1], "Moss,3"),
    "line 3: a quotation mark": TEXT.replace(ROWS[1], '"' + ROWS[1]),
    "2 columns named 'mass'": TEXT.replace("soil", "mass"),
    "line 4: this is not utf-8 text: set data.encoding": TEXT.encode("cp1252"),
    "data.decimal": changed("mass", "{:,}".format, CLEAN[["kind", "mass"]]),
    "data.date_order": changed("sown", lambda _: "01/02/2024"),
    "120 different labels": CLEAN.assign(kind=CLEAN["sown"]).to_csv(index=False),
}


@pytest.mark.parametrize("message", REFUSED)
def test_the_message_names_the_cause(message):
    with pytest.raises(UserError, match=message):
        load(REFUSED[message])


def test_a_key_settles_what_the_file_cannot():
    assert load(TEXT.encode("cp1252"), encoding="cp1252").fingerprint == load(TEXT).fingerprint
    unclear = changed("mass", "{:,}".format, CLEAN[["kind", "mass"]])
    thousands, decimals = (
        load(unclear, decimal=m).preparation.fills[0] for m in ("point", "comma")
    )
    assert thousands == pytest.approx(1000 * decimals)
    assert load(TEXT, categories=["mass"]).preparation.categories == ["mass", "soil"]


@pytest.mark.parametrize(
    ("cell", "mark", "value"),
    [("1.234,5", "comma", 1234.5), ("−12 %", "point", -0.12), ("1,23,456", "point", 123456),
     ("１２", "point", 12), ("1'200.5", "point", 1200.5), ("1,5", "point", None),
     ("0,123", "point", None), ("1_000", "point", None), ("1-2", "point", None)],
)  # fmt: skip
def test_numbers(cell, mark, value):
    assert parse_number(cell, mark) == value


def test_the_task_is_inferred_and_can_be_overridden():
    grades = CLEAN.assign(grade=np.arange(120) % 5).to_csv(index=False)
    assert load(grades, target="grade").task == "classification"
    assert load(grades, target="grade", task="regression").task == "regression"
    assert load(grades, target="mass").task == "regression"


def test_too_many_categories_are_refused_before_they_are_encoded():
    frame = pd.DataFrame(
        {"kind": ["a", "b"] * 32_000, "code": [f"c{n // 4}" for n in range(64_000)]}
    )
    with pytest.raises(UserError, match=r"over the limit of 10,000; 'code'"):
        load(frame.to_csv(index=False))


def test_the_vocabulary_comes_from_training_rows_alone():
    frame = reviews()
    held = load(frame.to_csv(index=False), target="verdict").splits["test"].rows.numpy()
    frame.loc[held, "review"] += " secret"
    data = load(frame.to_csv(index=False), target="verdict")
    assert "lovely" in data.preparation.vocabulary.tokens
    assert "secret" not in data.preparation.vocabulary.tokens
    assert any(note.startswith(f"{len(held)} of the") for note in data.notes)


def test_a_tab_file_may_hold_bare_quotation_marks():
    rows = [f'"{review}" she said\t{verdict}' for review, verdict, _ in reviews().to_numpy()]
    data = load("\n".join(["review\tverdict", *rows]), target="verdict")
    assert sum(map(len, data.splits.values())) == 300


def test_copies_of_a_row_stay_in_one_part():
    data = load(pd.concat([CLEAN] * 3, ignore_index=True).to_csv())
    train, val, test = (set((part.rows % 120).tolist()) for part in data.splits.values())
    assert (len(train | val | test), len(train) + len(val) + len(test)) == (120, 120)
    assert sum(map(len, data.splits.values())) == 360


def test_tickets_and_postcodes_are_not_quantities():
    tickets = [f"PC {n}" if n % 3 else str(n) for n in range(3000, 3120)]
    fitted = load(
        CLEAN.assign(ticket=tickets, code=["01067", "80331"] * 60).to_csv(index=False)
    ).preparation
    assert (fitted.numbers, fitted.categories) == (
        ["leaf length", "mass", "sown"],
        ["code", "soil"],
    )


def test_labels_that_may_differ_stay_apart_and_stray_spellings_are_counted():
    frame = CLEAN.assign(
        gene=["BB", "Bb", "bb"] * 40, sex=["Male", *["male", "female"] * 59, "male"]
    )
    data = load(frame)
    assert data.preparation.levels[:2] == [["BB", "Bb", "bb"], ["female", "male"]]
    assert noted(data, "merged 1 stray spellings in 'sex'")
    assert noted(load(frame, case="merge"), "not used (one value): gene")
    assert load(frame, target="gene").preparation.targets.names == ["BB", "Bb", "bb"]


def test_na_as_a_class_is_asked_about():
    frame = CLEAN.assign(kind=["NA", "EU", "ASIA"] * 40)
    with pytest.raises(UserError, match=r"data\.missing=\[\]"):
        load(frame)
    assert load(frame, missing=[]).preparation.targets.names == ["ASIA", "EU", "NA"]
    assert noted(load(frame, missing=["NA"]), "rows: 120 read, 80 used, 40 left out")
    assert noted(load(with_cell("kind", "NA")), "rows: 120 read, 119 used")


def test_any_number_of_copies_stay_together_unless_repeats_are_natural():
    parts = load(pd.concat([CLEAN[:24]] * 30)).splits
    assert sum(len(set((part.rows % 24).tolist())) for part in parts.values()) == 24
    coarse = load(CLEAN[["kind", "soil"]])
    assert [len(part) for part in coarse.splits.values()] == [86, 10, 24]
    assert noted(coarse, "the inputs have so few values that repeats are natural")


def test_an_identifier_is_known_by_its_values():
    frame = CLEAN.assign(customer=1000 + np.arange(120) ** 2)
    assert load(frame).fingerprint == load(TEXT).fingerprint
    assert load(frame.replace(1004, np.nan)).fingerprint == load(TEXT).fingerprint
    assert "customer" in load(frame, numbers=["customer"]).preparation.numbers


@pytest.mark.parametrize("target", ["kind", "mass"])
def test_a_column_that_gives_the_target_away_is_named(target):
    frame = CLEAN.drop(columns="leaf length").assign(
        kind=np.random.default_rng(1).integers(3, size=120)
    )
    assert not any("gives the target" in note for note in load(frame, target=target).notes)
    leaky = frame.assign(code=1.2 * frame[target] + 0.5)
    assert noted(load(leaky, target=target), "'code' alone all but gives the target")


def test_numbered_columns_are_in_their_natural_order():
    names = [f"step {number}" for number in range(12)]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 12)), columns=names)
    assert load(frame[names[::-1]].assign(kind=CLEAN["kind"])).preparation.numbers == names


def test_rows_of_pixels_are_images():
    images = np.random.default_rng(0).integers(256, size=(120, 6, 6))
    frame = pd.DataFrame(images.reshape(120, 36)).add_prefix("pixel").assign(kind=CLEAN["kind"])
    part = load(frame).splits["train"]
    x, _ = part.take(part.rows)
    known = images[part.rows]
    np.testing.assert_allclose(x[:, 0], (known - known.mean()) / known.std(), atol=1e-5)
    assert load(frame, image="4x9").data_shape.input_shape == (1, 4, 9)
    assert load(frame, image="none").data_shape.input_shape == (36,)
    with pytest.raises(UserError, match="36 columns of numbers"):
        load(frame, image="5x5")


@pytest.mark.parametrize("late", ["3078", " NA", "n/a", '"3,078"', "heavy"])
def test_a_file_that_is_parsed_in_pieces(late):
    rows = ROWS * 400
    rows[-2] = f"Fern,1.5,{late},clay,2020-01-05"
    content = "\n".join([HEADER, *rows])
    if late == "heavy":
        with pytest.raises(UserError, match="line 48000, column 'mass'"):
            load(content)
        return
    Path("t.csv").write_text(content)
    table = read_table("t.csv", FileFormat(), Expected("kind"))
    wanted = pd.read_csv("t.csv", skipinitialspace=True, thousands=",")
    np.testing.assert_array_equal(table.column("mass").numbers, wanted["mass"])
    assert table.column("soil").cells() == wanted["soil"].tolist()
