"""A trained run reads new input as it decided to read its training data."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from handgrad.storage.trained import load
from samples import plants, shops, tides

TABLE = ["gradients=none", "model=mlp", "data=table", "data.path=t.csv"]
SERIES = ["gradients=none", "model=mlp", "data=series", "data.path=t.csv"]


def predicted(handgrad, text, *words):
    Path("new.csv").write_text(text)
    outcome = handgrad("predict", "run", "new.csv", *words)
    assert not outcome.failed, outcome.err
    return pd.read_csv(io.StringIO(outcome.out)), outcome.err


def test_marks_and_dates_that_a_short_input_leaves_open(train):
    frame = plants()
    british = pd.to_datetime(frame["sown"]).dt.strftime("%d/%m/%y")
    german = frame.assign(mass=frame["mass"].map("{:,}".format).str.replace(",", "."), sown=british)
    german.to_csv("t.csv", sep="\t", decimal=",", index=False)
    train(*TABLE, "data.target=kind")
    trained = load("run")
    row = {"leaf length": [12], "mass": [3500], "soil": ["clay"], "sown": ["2020-02-03"]}
    spelt = pd.DataFrame(row | {"mass": ["3.500"], "sown": ["03/02/20"]})
    spelt.to_csv("new.csv", sep="\t", index=False)
    for source in ("new.csv", spelt):
        torch.testing.assert_close(trained.prepare(source), trained.prepare(row))


def test_columns_without_a_header_go_by_position(train, handgrad):
    frame = plants()
    frame.to_csv("t.csv", header=False, index=False)
    train(*TABLE, "data.target=1", "trainer.max_epochs=5")
    for new in (frame, frame.drop(columns="kind"), frame[:1]):
        answers, _ = predicted(handgrad, new.to_csv(header=False, index=False))
        assert answers["prediction"].tolist() == frame["kind"][: len(new)].tolist()
    assert len(predicted(handgrad, "Fern,10,3000,clay,2020-01-05,\n")[0]) == 1
    Path("new.csv").write_text("10,3000,clay,2020-01-05,\n")
    assert "unclear whether column 1" in handgrad("predict", "run", "new.csv").err
    from_frame = load("run").predict(pd.read_csv("t.csv", header=None))
    assert from_frame["prediction"].tolist() == frame["kind"].tolist()
    assert not handgrad("evaluate", "run").failed
    assert not handgrad("resume", "run", "trainer.max_epochs=6").failed


def test_each_row_gets_an_answer_and_an_empty_column_is_named(train, handgrad):
    frame = plants().replace("clay", "Average")[["soil", "mass", "leaf length", "kind"]]
    frame.to_csv("t.csv", index=False)
    train(*TABLE, "data.target=kind")
    answers, notes = predicted(handgrad, "soil,mass,leaf length\nsand,,11\nsand,,12\nAverage,,13\n")
    assert answers["line"].tolist() == [2, 3, 4]
    assert "every row lacks 'mass'" in notes
    _, notes = predicted(handgrad, frame.assign(mass=frame["mass"] / 1000).to_csv(index=False))
    assert "'mass' is on another scale" in notes
    Path("bad.csv").write_text("soil,mass,leaf length\nsand,heavy,11\n")
    assert "data.categories" not in handgrad("predict", "run", "bad.csv").err


def test_a_table_of_pixels_trains_lenet(train):
    labels = np.arange(60) % 2
    pixels = np.random.default_rng(0).integers(9, size=(60, 64)) + 8 * labels[:, None]
    np.savetxt("t.csv", np.c_[labels, pixels], "%d")
    metrics = train(*TABLE, "model=lenet", "data.target=1", "trainer.max_epochs=12")
    assert metrics["test/acc"] == 1


def test_each_of_several_series_gets_a_forecast_in_its_units(train, handgrad):
    frame = shops(143)
    last = frame["day"].nlargest(9).min()
    past, future = frame[frame["day"] < last], frame[frame["day"] >= last]
    past.to_csv("t.csv", index=False)
    words = ["data.target=sales", "data.group=shop", "data.horizon=3", "trainer.max_epochs=15"]
    metrics = train(*SERIES, *words)
    sales = past["sales"].to_numpy().reshape(3, 140)
    starts = np.arange(112, 138)[:, None]
    repeated = np.abs(sales[:, starts + np.arange(3)] - sales[:, starts - 1]).mean()
    assert metrics["test/baseline_mae"] == pytest.approx(repeated, rel=1e-5)
    answers, _ = predicted(handgrad, past.to_csv(index=False))
    assert answers["shop"].tolist() == future["shop"].tolist()
    assert answers["day"].tolist() == future["day"].astype(str).tolist()
    np.testing.assert_allclose(answers["prediction"], future["sales"], rtol=0.08)
    scores = json.loads(handgrad("evaluate", "run", "--json").out)
    assert scores == pytest.approx({k: v for k, v in metrics.items() if k.startswith("test/")})


def test_a_short_file_may_go_on_from_the_training_file(train, handgrad):
    frame = tides(305)
    frame[:300].to_csv("t.csv", index=False)
    train(*SERIES, "data.target=level", "data.window=20")
    Path("t.csv").unlink()
    short, _ = predicted(handgrad, frame[300:].to_csv(index=False))
    scores = json.loads(handgrad("evaluate", "run", "new.csv", "--json").out)
    steps = frame["level"].diff()[300:].abs()
    assert scores["test/baseline_mae"] == pytest.approx(steps.mean(), rel=1e-5)
    pd.testing.assert_frame_equal(short, predicted(handgrad, frame.to_csv(index=False))[0])
    frame[302:].to_csv("gap.csv", index=False)
    assert "needs 21 or more" in handgrad("evaluate", "run", "gap.csv").err
    _, notes = predicted(handgrad, frame.assign(level=frame["level"] / 10).to_csv(index=False))
    assert "'level' is on another scale" in notes
    handgrad("export", "run", "--no-onnx")
    assert "endings" not in json.loads(Path("run/export/preparation.json").read_text())


def test_a_small_data_set_gets_more_epochs_unless_told(handgrad, monkeypatch):
    monkeypatch.setattr("handgrad.training.length.FEWEST_STEPS", 180)
    plants().to_csv("t.csv", index=False)
    for run, words in (("auto", []), ("told", ["trainer.max_epochs=2"])):
        handgrad("train", *TABLE, "data.target=kind", f"run_dir={run}", *words)
    auto, told = (
        yaml.safe_load(Path(r, "config.yaml").read_text())["trainer"] for r in ("auto", "told")
    )
    assert (auto["max_epochs"], auto["patience"]) == (60, 20)  # three batches an epoch
    assert (told["max_epochs"], told["patience"]) == (2, 10)
