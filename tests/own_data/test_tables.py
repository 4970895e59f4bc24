"""A table gives the clean file's examples however it was saved, or a message with the cause."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from handgrad.datamodules import DATA
from handgrad.errors import UserError
from handgrad.readers.numbers import parse_number
from samples import plants, reviews, tides

CLEAN = plants()
TEXT = CLEAN.to_csv(index=False)
HEADER, *ROWS = TEXT.splitlines()


def load(content, name="table", target="kind", **options):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return DATA.build(name, path="t.csv", target=target, **options)


def changed(column, change, frame=CLEAN, **options):
    return frame.assign(**{column: frame[column].map(change)}).to_csv(index=False, **options)


def with_cell(column, value, row=3):
    frame = CLEAN.astype(object)
    frame.loc[row, column] = value
    return frame.to_csv(index=False)


def dates(form):
    return changed("sown", lambda day: pd.Timestamp(day).strftime(form))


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
    "row numbers": CLEAN.to_csv(),
    "column order": CLEAN.iloc[:, ::-1].to_csv(index=False),
    **{form: dates(form) for form in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y", "%Y/%m/%d")},
}


@pytest.mark.parametrize("spelling", SAME)
def test_the_same_examples(spelling):
    assert load(SAME[spelling]).fingerprint == load(TEXT).fingerprint


def test_the_features_are_what_pandas_and_the_training_rows_give():
    frame = CLEAN.copy()
    frame.loc[::7, "mass"] = np.nan
    data = load(frame.to_csv(index=False, na_rep=" NA"), ignore=["sown", "leaf length"])
    train, val, test = (data.parts[name].rows.numpy() for name in ("train", "val", "test"))
    assert sorted([*train, *val, *test]) == list(range(120))
    assert CLEAN["kind"][load(TEXT).parts["test"].rows.numpy()].value_counts().tolist() == [8, 8, 8]
    mass = frame["mass"].fillna(frame["mass"][train].median())
    scaled = (mass - mass[train].mean()) / mass[train].std(ddof=0)
    wanted = np.c_[scaled, frame["mass"].isna(), pd.get_dummies(frame["soil"])].astype("f4")
    x, y = data.parts["test"].take(torch.from_numpy(test))
    np.testing.assert_allclose(x, wanted[test], atol=1e-6)
    assert [data.preparation.targets.names[code] for code in y] == list(frame["kind"][test])


REFUSED = {
    "t.csv is empty": "\n \n",
    "no rows below its header": HEADER,
    "has 4 examples": "\n".join([HEADER, *ROWS[:4]]),
    "no column 'kind'; its header names 'type', 'leaf length'": TEXT.replace("kind", "type"),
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
    held = load(frame.to_csv(index=False), target="verdict").parts["test"].rows.numpy()
    frame.loc[held, "review"] += " secret"
    data = load(frame.to_csv(index=False), target="verdict")
    assert "lovely" in data.preparation.vocabulary.tokens
    assert "secret" not in data.preparation.vocabulary.tokens
    assert any(note.startswith(f"{len(held)} of the") for note in data.notes)


def test_a_tab_file_may_hold_bare_quotation_marks():
    rows = [f'"{review}" she said\t{verdict}' for review, verdict, _ in reviews().to_numpy()]
    data = load("\n".join(["review\tverdict", *rows]), target="verdict")
    assert sum(map(len, data.parts.values())) == 300


def series(frame, **options):
    return load(frame.to_csv(index=False), "series", "level", window=8, horizon=2, **options)


def test_a_series_is_split_in_time_whatever_the_order_of_its_rows():
    frame = tides()
    data = series(frame)
    assert data.preparation.columns == ["level", "push"]
    train, val, test = (part.rows for part in data.parts.values())
    assert (train[-1] + 2, val[-1] + 2, test[-1] + 2) == (val[0], test[0], 600)
    split = frame.assign(time=frame["time"].dt.date, clock=frame["time"].dt.time)
    british = frame.assign(time=frame["time"].dt.strftime("%d/%m/%Y %H:%M"))[::-1]
    for other in (british, frame[::-1], frame.sample(frac=1, random_state=0), split[::-1]):
        assert series(other).fingerprint == data.fingerprint
    frame.loc[int(test[0]) :, "level"] *= 50
    assert series(frame).preparation == data.preparation
    with pytest.raises(UserError, match=r"line 602, column 'time'.* repeats"):
        series(pd.concat([frame, frame]))


def test_a_gap_in_a_series_is_filled_from_the_past_and_never_scored():
    frame = tides()
    frame.loc[100, "level"] = np.nan
    part = series(frame).parts["train"]
    x, y = part.take(torch.tensor([100, 101]))
    assert y.isnan().tolist() == [[True, False], [False, False]]
    assert x[1, -2:, 0].tolist() == [0, 0]


MONTHLY = pd.DataFrame(
    {"month": pd.date_range("2019-01", periods=60, freq="MS"), "level": np.arange(60) ** 1.5}
)


@pytest.mark.parametrize(
    "form", ["%b-%y", "%B %Y", "%m/%Y", "%Y%m", "%Y%m%d", "%Y-%m", "%Y年%m月", None]
)
def test_months_newest_first(form):
    months = MONTHLY["month"].dt
    spelt = (
        {"month": months.strftime(form)} if form else {"year": months.year, "month": months.month}
    )
    frame = pd.DataFrame(spelt | {"level": MONTHLY["level"]})[::-1]
    data = series(frame, columns=["level"])
    assert data.fingerprint == series(MONTHLY).fingerprint
    assert data.parts["test"].keys == ["2024-01-01", "2024-02-01"]


def test_a_time_column_that_cannot_be_read_is_not_guessed_at():
    frame = MONTHLY.assign(month=[f"Dezember {n}x" for n in range(60)])
    with pytest.raises(UserError, match=r"data\.time=none"):
        series(frame)
    assert series(frame, time="none").fingerprint == series(MONTHLY).fingerprint


def test_copies_of_a_row_stay_in_one_part():
    data = load(pd.concat([CLEAN] * 3, ignore_index=True).to_csv())
    train, val, test = (set((part.rows % 120).tolist()) for part in data.parts.values())
    assert (len(train | val | test), len(train) + len(val) + len(test)) == (120, 120)
    assert sum(map(len, data.parts.values())) == 360


def test_tickets_and_postcodes_are_not_quantities():
    tickets = [f"PC {n}" if n % 3 else str(n) for n in range(3000, 3120)]
    fitted = load(
        CLEAN.assign(ticket=tickets, code=["01067", "80331"] * 60).to_csv(index=False)
    ).preparation
    assert (fitted.numbers, fitted.categories) == (
        ["leaf length", "mass", "sown"],
        ["code", "soil"],
    )
