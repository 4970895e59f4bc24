"""The first and last rows of a file, and files whose parts could be taken for something else."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from handgrad.errors import UserError
from handgrad.storage import trained
from samples import load, noted

RANDOM = np.random.default_rng(0)
DAYS = pd.date_range("2020-01-01", periods=120)
LEVEL = RANDOM.normal(5, 1, 120).round(2)
TREES = pd.DataFrame(
    {
        "a": LEVEL,
        "b": RANDOM.normal(50, 5, 120).round(1),
        "colour": RANDOM.choice(["red", "blue"], 120),
        "kind": RANDOM.choice(["oak", "yew"], 120),
    }
)
HEADERLESS = TREES.to_csv(index=False, header=False)


def rows_used(data):
    return sum(map(len, data.splits.values()))


@pytest.mark.parametrize("index", [DAYS, None])
@pytest.mark.parametrize("name", ["y", None])
def test_one_column_that_pandas_saved_with_its_index(name, index):
    data = load(pd.Series(LEVEL, index, name=name).to_csv(), "series", name or "0")
    assert noted(data, "rows: 120 read, 120 used")


def test_a_header_that_numpy_wrote_as_a_comment():
    np.savetxt(text := io.StringIO(), TREES[["a", "b"]], header="a b")
    assert load(text.getvalue(), target="b").preparation.inputs == ["a"]


@pytest.mark.parametrize(
    "rows",
    [
        {"Total": "sum", "Mean": "mean"},
        {"Mean": "mean", "SD": "std"},
        {"Min": "min", "Max": "max", "Average": "mean"},
        {"Total": "sum", "Count": "count"},
    ],
)
@pytest.mark.parametrize("title_column", ["colour", "kind"])
def test_several_summary_rows(rows, title_column):
    summaries = TREES[["a", "b"]].agg(list(rows.values())).assign(colour="red", kind="oak")
    summaries[title_column] = list(rows)
    assert load(pd.concat([TREES, summaries])).fingerprint == load(TREES).fingerprint


def test_a_total_above_the_data():
    total = TREES[["a", "b"]].agg(["sum"]).assign(colour="Total", kind="oak")
    assert load(pd.concat([total, TREES])).fingerprint == load(TREES).fingerprint


def test_max_may_be_a_name_above_a_total():
    frame = TREES.assign(colour=[*TREES.colour[:-1], "Max"])
    total = frame[["a", "b"]].agg(["sum"]).assign(colour="Total", kind="oak")
    assert rows_used(load(pd.concat([frame, total]))) == 120


def test_a_header_repeated_in_another_case():
    joined = TREES.to_csv(index=False) + "A,B,Colour,Kind\n"
    assert load(joined).preparation.targets.names == ["oak", "yew"]


@pytest.mark.parametrize("options", [{}, {"header": "false"}])
def test_a_first_row_with_many_gaps_is_no_title(options):
    assert rows_used(load(",,green,oak\n" + HEADERLESS, target=4, **options)) == 121


def test_an_only_input_may_rise_with_the_rows():
    frame = pd.DataFrame({"dose": 5 * np.arange(120), "y": LEVEL})
    assert load(frame, target="y").preparation.inputs == ["dose"]


def test_compact_dates_without_a_header_set_the_order():
    frame = pd.DataFrame({"day": DAYS.strftime("%Y%m%d"), "y": LEVEL})
    newest_first = load(frame[::-1].to_csv(index=False, header=False), "series", 2)
    assert newest_first.fingerprint == load(frame, "series", "y").fingerprint


def test_several_series_whose_times_never_repeat():
    times = [*DAYS[:60], *(DAYS[:60] + pd.Timedelta(seconds=7))]
    sensors = pd.DataFrame({"sensor": np.repeat(["A", "B"], 60), "date": times, "y": LEVEL})
    with pytest.raises(UserError, match=r"data\.group=sensor, or data\.time=date"):
        load(sensors, "series", "y")
    assert load(sensors, "series", "y", time="date").preparation.group is None
    units = pd.DataFrame(
        {"unit": [1] * 50 + [2] * 70, "cycle": [*range(50), *range(70)], "y": LEVEL}
    )
    with pytest.raises(UserError, match=r"data\.group=unit, or data\.time=none"):
        load(units, "series", "y")


def test_weekdays_name_no_series():
    days = pd.bdate_range("2020-01-01", periods=120)
    frame = pd.DataFrame({"date": days, "weekday": days.day_name(), "y": LEVEL})
    assert load(frame, "series", "y").preparation.time == "date"


def answers(handgrad, text):
    Path("new.csv").write_text(text)
    outcome = handgrad("predict", "run", "new.csv")
    assert not outcome.failed, outcome.err
    return pd.read_csv(io.StringIO(outcome.out)), outcome.err


def test_a_run_without_a_header_answers_every_row(train, handgrad):
    Path("t.csv").write_text(HEADERLESS)
    train("data=table", "data.path=t.csv", "data.target=4", "gradients=none")
    assert len(answers(handgrad, ",,green\n5,50,red\n")[0]) == 2
    found, remarks = answers(handgrad, "a,b,colour\n5,50,red\n4,40,blue\n")
    assert len(found) == 2
    assert "data.header=true" in remarks
    Path("new.csv").write_text("n.d.,n.d.,red\n4,40,blue\n")
    assert "line 1" in handgrad("predict", "run", "new.csv").err

    run, frame = trained.load("run"), pd.read_csv("t.csv", header=None)
    pd.testing.assert_frame_equal(run.predict(frame[[1, 2, 0]]), run.predict(frame))


def test_a_run_without_a_header_keeps_sentences_whole(train, handgrad):
    words = RANDOM.choice(["the", "cat", "dog", "ran", "you", "sat"], (120, 6))
    frame = pd.DataFrame({"kind": TREES.kind, "text": [" ".join(row) for row in words]})
    frame.to_csv("t.tsv", sep="\t", index=False, header=False)
    train("data=table", "data.path=t.tsv", "data.target=1", "gradients=none")
    for sentences in (["dog, you cat", "the dog, ran"], ["the cat", "dog ran"], ["the cat sat"]):
        expected = trained.load("run").predict(sentences).iloc[:, -1]
        bare, _ = answers(handgrad, "\n".join(sentences))
        labelled, _ = answers(handgrad, "\n".join(f"oak\t{text}" for text in sentences))
        assert bare.iloc[:, -1].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
        assert labelled.iloc[:, -1].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
