"""A series keeps its order in time, and is forecast at its own scale."""

import numpy as np
import pandas as pd
import pytest
import torch

from handgrad.errors import UserError
from handgrad.inputs.file_format import FileFormat
from samples import load, noted, shops, tides


def next_times(data):
    ((_, times),) = data.preparation.read("t.csv", FileFormat(), False, []).keys
    return times


def series(frame, **options):
    return load(frame, "series", "level", **{"window": 8, "horizon": 2} | options)


def test_a_series_is_split_in_time_whatever_the_order_of_its_rows():
    frame = tides()
    data = series(frame)
    assert data.preparation.columns == ["level", "push"]
    train, val, test = (part.rows for part in data.splits.values())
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
    part = series(frame).splits["train"]
    x, y = part.take(torch.tensor([100, 101]))
    assert y[:, :, 0].isnan().tolist() == [[True, False], [False, False]]
    assert x[1, -2:, 0].tolist() == [0, 0]


MONTHLY = pd.DataFrame(
    {"month": pd.date_range("2019-01", periods=60, freq="MS"), "level": np.arange(60) ** 1.5}
)


@pytest.mark.parametrize(
    "spelling", ["%b-%y", "%B %Y", "%m/%Y", "%Y%m", "%Y%m%d", "%Y-%m", "%Y年%m月", None]
)
def test_months_newest_first(spelling):
    months = MONTHLY["month"].dt
    spelt = (
        {"month": months.strftime(spelling)}
        if spelling
        else {"year": months.year, "month": months.month}
    )
    frame = pd.DataFrame(spelt | {"level": MONTHLY["level"]})[::-1]
    data = series(frame, columns=["level"])
    assert next_times(data) == ["2024-01-01", "2024-02-01"]
    assert data.fingerprint == series(MONTHLY).fingerprint


def test_a_time_column_that_cannot_be_read_is_not_guessed_at():
    frame = MONTHLY.assign(month=[f"Dezember {n}x" for n in range(60)])
    with pytest.raises(UserError, match=r"data\.time=none"):
        series(frame)
    assert series(frame, time="none").fingerprint == series(MONTHLY).fingerprint


NOISE = np.random.default_rng(0).normal(size=(2, 100)).round(3)


def levels(data):
    return data.splits["train"].values[:, 0].tolist()


@pytest.mark.parametrize(
    ("other", "options"),
    [
        ({"T": NOISE[1]}, {}),
        ({"date": pd.date_range("2020", periods=100)[np.argsort(NOISE[1])]}, {"ignore": ["date"]}),
        (
            {
                "day": pd.date_range("2020", periods=100, freq="min"),
                "wait": [f"{n % 7}:{n % 50 + 10}" for n in range(100)],
            },
            {},
        ),
        ({"period": [f"{n // 12 + 1}-{n % 12 + 1:02}" for n in range(100)]}, {}),
    ],
)
def test_rows_keep_their_order(other, options):
    assert levels(series(pd.DataFrame({"level": NOISE[0]} | other), **options)) == list(NOISE[0])


def test_the_target_is_never_the_time():
    frame = pd.DataFrame({"time": NOISE[0]})
    assert levels(load(frame, "series", "time")) == list(NOISE[0])
    with pytest.raises(UserError, match="is the target"):
        load(frame, "series", "time", time="time")


def test_a_name_alone_shuffles_no_rows():
    frame = pd.DataFrame({"time": NOISE[1], "level": NOISE[0]}).drop_duplicates("time")
    with pytest.raises(UserError, match=r"data\.time=none"):
        series(frame)
    assert levels(series(frame, time="time")) == frame.sort_values("time")["level"].tolist()


@pytest.mark.parametrize(
    ("start", "step", "spelling"),
    [
        ("2011-03-01", "D", "%y/%m/%d"),
        ("2011-03-01", "D", "%d/%m/%y"),
        ("2011-03-01", "B", "%m-%d-%y"),
        ("1964-01-01", "MS", "%b-%y"),
        ("1949-01-01", "MS", "%d/%m/%y"),
        ("1995-01-01", "MS", "%m/%d/%Y"),
    ],
)
def test_a_date_is_read_so_that_the_file_is_in_order(start, step, spelling):
    days = pd.date_range(start, periods=102, freq=step)
    data = series(pd.DataFrame({"when": days[:100].strftime(spelling), "level": NOISE[0]}))
    assert levels(data) == list(NOISE[0])
    assert next_times(data) == list(days[100:].astype(str))


def test_dates_that_are_in_order_under_no_reading_are_asked_about():
    days = pd.date_range("2011-03-01", periods=100)[np.argsort(NOISE[1])]
    frame = pd.DataFrame({"when": days.strftime("%d/%m/%y"), "level": NOISE[0]})
    with pytest.raises(UserError, match=r"data\.date_order to dmy or ymd"):
        series(frame)
    assert next_times(series(frame, date_order="dmy"))[0] == "2011-06-09"


def test_several_series_are_each_split_in_time_at_their_own_scale():
    frame = shops().rename(columns={"sales": "level"})
    with pytest.raises(UserError, match=r"set data\.group=shop"):
        series(frame)
    stub = pd.DataFrame({"shop": "new", "day": frame["day"].unique()[:5], "level": 1})
    data = series(pd.concat([frame, stub]).sample(frac=1, random_state=0), group="shop")
    assert noted(data, "rows: 425 read, 420 used, 5 left out")
    train, _, test = (part.rows.numpy() for part in data.splits.values())
    assert ((train % 140).min(), (train % 140).max(), (test % 140).min()) == (8, 96, 112)
    x, y = data.splits["train"].take(torch.from_numpy(train))
    for values in (x[:, :, 0], y[:, :, 0]):
        assert [float(v.std()) for v in values.chunk(3)] == pytest.approx([1] * 3, abs=0.2)


def test_a_column_of_labels_is_an_input_if_it_helps():
    weather = np.random.default_rng(0).choice(["rain", "sun", "fog"], 3001)
    frame = tides(3000)[["time"]].assign(
        level=5.0 * (weather[:-1] == "sun"), sky=weather[1:], clerk=["Ann", "Ann", "Bo"] * 1000
    )
    data = series(frame)
    assert (data.preparation.categories, data.data_shape.input_shape) == (["sky"], (8, 4))
    assert series(frame, categories=["clerk"]).preparation.categories == ["clerk", "sky"]


@pytest.mark.parametrize("slope", [0, 3])
def test_the_seasonal_baseline_is_the_better_rule_on_validation(slope):
    months = pd.date_range("2000", periods=100, freq="MS")
    y = pd.Series(slope * np.arange(100) + 20 * np.sin(months.month) + NOISE[0])
    data = series(pd.DataFrame({"month": months, "level": y}), horizon=1)
    forecast = y.shift(1) + y.shift(12) - y.shift(13) if slope else y.shift(12)
    assert data.baselines() == {
        "test/baseline_seasonal_mae": pytest.approx((y - forecast)[80:].abs().mean())
    }


def test_the_seasonal_baseline_reaches_past_one_season():
    days = pd.date_range("2020", periods=200)
    frame = pd.DataFrame({"day": days, "level": np.arange(200) + days.day_of_week**2})
    assert series(frame, horizon=16).baselines()["test/baseline_seasonal_mae"] == 0
