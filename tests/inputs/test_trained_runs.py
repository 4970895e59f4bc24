"""Each kind of data trains in one command, and its run folder then works without the data."""

import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from handgrad.models.recurrent import lstm
from handgrad.storage.trained import load
from samples import VERSE, pictures, plants, reviews, running_signs, tides

QUICK = "gradients=none"


def tags(kind):
    return set(EventAccumulator("run").Reload().Tags()[kind])


def predicted(handgrad, *words):
    outcome = handgrad("predict", "run", *words)
    assert not outcome.failed, outcome.err
    return pd.read_csv(io.StringIO(outcome.out)), outcome.err


def evaluated(handgrad, *words):
    outcome = handgrad("evaluate", "run", "--json", *words)
    assert not outcome.failed, outcome.err
    return json.loads(outcome.out)


def test_a_table_of_classes(train, handgrad):
    frame = plants().replace("Moss", "=cmd()")
    frame.to_csv("plants (1).csv", index=False)
    metrics = train(
        "model=mlp",
        "data=table",
        "data.path=plants (1).csv",
        "data.target=kind",
        "trainer.max_epochs=5",
    )
    assert metrics["test/acc"] > 0.95
    assert metrics["test/baseline_acc"] == pytest.approx(1 / 3)
    assert evaluated(handgrad) == {k: v for k, v in metrics.items() if k.startswith("test/")}
    assert "test/confusion" in tags("images")
    frame[1:].to_csv("plants (1).csv", index=False)
    assert "has changed" in handgrad("evaluate", "run").err
    Path("plants (1).csv").unlink()

    new = frame.drop(columns="kind").iloc[:, ::-1].copy()
    new.loc[:1, "soil"] = "peat"
    new.to_csv("new.csv", sep=";", decimal=",", index=False)
    answers, notes = predicted(handgrad, "new.csv")
    assert "2 values of 'soil' were not in training" in notes
    assert answers["line"].tolist() == list(range(2, 122))
    assert (answers["prediction"] == frame["kind"].replace("=cmd()", "'=cmd()")).mean() > 0.95
    np.testing.assert_allclose(answers.filter(like="p(").sum(axis=1), 1, atol=1e-5)
    with pytest.warns(UserWarning, match="not in training"):
        backwards = load("run").predict(new[::-1])
    assert (backwards["p(Fern)"] - answers["p(Fern)"]).abs().max() < 1e-5  # aligned by index
    new.assign(mass=new["mass"] * 1000).to_csv("mg.csv", index=False)
    assert "'mass' on line 2: are the units the same?" in predicted(handgrad, "mg.csv")[1]

    before = Path("new.csv").read_bytes()
    assert (
        "is the input"
        in handgrad("predict", "run", "new.csv", "--output", "new.csv", "--overwrite").err
    )
    assert Path("new.csv").read_bytes() == before
    new.drop(columns="mass").to_csv("short.csv", index=False)
    assert (
        "short.csv has no column 'mass'"
        in handgrad("predict", "run", "short.csv", "--output", "o").err
    )
    assert not Path("o").exists()
    assert "use predict" in handgrad("sample", "run").err


def test_a_table_of_values_reports_the_original_units(train, handgrad):
    frame = plants()
    frame.to_csv("t.csv", index=False)
    train(
        QUICK,
        "model=mlp",
        "data=table",
        "data.path=t.csv",
        "data.target=mass",
        "trainer.max_epochs=5",
    )
    error = predicted(handgrad, "t.csv")[0]["prediction"] - frame["mass"]
    metrics = evaluated(handgrad, "t.csv")
    assert metrics["test/mae"] == pytest.approx(error.abs().mean(), rel=1e-4)
    assert metrics["test/rmse"] == pytest.approx(np.sqrt((error**2).mean()), rel=1e-4)
    assert metrics["test/baseline_rmse"] == pytest.approx(frame["mass"].std(), rel=0.02)
    assert metrics["test/rmse"] < 0.4 * metrics["test/baseline_rmse"]


def test_sentences_of_different_lengths(train, handgrad):
    reviews().to_csv("t.csv", index=False)
    words = "data=table", "data.path=t.csv", "data.target=verdict", "data.ignore=noise"
    assert train("model=gru", *words, "trainer.max_epochs=8")["test/acc"] > 0.95
    Path("new.txt").write_text(
        "LOVELY, old film\n\nthe music was awful and the film was rather zzz\n"
    )
    answers, notes = predicted(handgrad, "new.txt")
    assert answers["prediction"][[0, 2]].tolist() == ["good", "bad"]
    assert "outside the vocabulary" in notes
    alone = load("run").predict(["LOVELY, old film"])  # with no padding
    assert alone["p(good)"][0] == pytest.approx(answers["p(good)"][0], abs=1e-5)


def test_a_series(train, handgrad):
    frame = tides()
    frame.to_csv("t.csv", index=False)
    words = "data=series", "data.path=t.csv", "data.target=level", "data.horizon=2", "data.window=6"
    metrics = train(QUICK, "model=mlp", *words, "trainer.max_epochs=10")
    level, starts = frame["level"].to_numpy(), np.arange(480, 599)
    repeated = np.abs(level[starts[:, None] + [0, 1]] - level[starts - 1, None]).mean()
    assert metrics["test/baseline_mae"] == pytest.approx(repeated, rel=1e-5)
    assert metrics["test/mae"] < 0.3 * repeated
    frame[:-2].to_csv("t.csv", index=False)
    answers, _ = predicted(handgrad, "t.csv")
    assert answers["time"].tolist() == frame["time"][-2:].astype(str).tolist()
    np.testing.assert_allclose(answers["prediction"], level[-2:], atol=3)


@pytest.mark.parametrize("model", ["lstm", "mlp"])
def test_padded_sequences_with_a_target_at_each_step(train, handgrad, model):
    found = running_signs()
    np.savez("a.npz", **found)
    metrics = train(
        f"model={model}",
        "data=arrays",
        "data.path=a.npz",
        "optimizer.lr=0.02",
        "trainer.max_epochs=8",
    )
    assert metrics["test/acc"] > 0.9
    answers, _ = predicted(handgrad, "a.npz")
    assert len(answers) == found["lengths"].sum()
    right = answers["prediction"] == found["y"][answers["index"], answers["step"]]
    assert evaluated(handgrad, "a.npz")["test/acc"] == pytest.approx(right.mean())


def test_an_image_folder(train, handgrad):
    pictures("p")
    assert (
        train(QUICK, "model=lenet", "data=image_folder", "data.path=p", "trainer.max_epochs=8")[
            "test/acc"
        ]
        == 1
    )
    assert {"kernels/features.conv1", "feature_maps/features.conv2"} <= tags("images")
    shutil.move("p", "q")
    assert predicted(handgrad, "q/亮/0.JPG")[0]["prediction"].tolist() == ["亮"]
    assert len(predicted(handgrad, "q")[0]) == 40
    assert evaluated(handgrad, "q")["test/acc"] == 1
    np.save("unit.npy", np.random.default_rng(0).random((2, 3, 32, 32)))
    assert "on another scale" in predicted(handgrad, "unit.npy")[1]


@pytest.mark.parametrize(("model", "level"), [("lstm", "characters"), ("mlp", "words")])
def test_a_language_model(train, handgrad, model, level):
    (path := Path("数据 集/诗.txt")).parent.mkdir()
    path.write_text(VERSE)
    words = f"data.path={path}", f"data.level={level}", "data.batch_size=4", "data.steps=16"
    metrics = train(f"model={model}", "data=text", *words, "trainer.max_epochs=2")
    assert metrics["test/perplexity"] == pytest.approx(np.exp(metrics["test/loss"]), rel=1e-5)
    assert "sample/text_summary" in tags("tensors")
    path.unlink()

    def sample(*words):
        return handgrad("sample", "run", "--prompt", "one red", "--length", 40, *words).out

    assert VERSE.startswith(sample("--temperature", 0)[:-1])
    hot = [sample("--temperature", 9, "--seed", seed) for seed in (1, 1, 2)]
    assert hot[0] == hot[1] != hot[2]

    # Carrying the state from batch to batch must equal one pass over the whole text.
    Path("new.txt").write_text("two red dogs, ten hen.\n" * 9)
    trained = load("run")
    tokens = trained.read("new.txt", labelled=True).tokens.long()
    whole = nn.functional.cross_entropy(trained.model(tokens[None, :-1])[0], tokens[1:])
    assert evaluated(handgrad, "new.txt")["test/loss"] == pytest.approx(whole.item(), rel=1e-5)


EXPORTS = {
    "lenet": "model=lenet model.batch_norm=true model.pooling=average",
    "gru": "model=gru model.num_layers=2 model.bidirectional=true",
    "text": "model=lstm data=text data.path=v.txt",
    "window": "model=mlp data=text data.path=v.txt",
    "sentences": "model.bidirectional=true data=table data.path=r.csv data.target=verdict",
    "mlp on sentences": "model=mlp data=table data.path=r.csv data.target=verdict",
    "steps": "model=rnn data=arrays data.path=a.npz",
}


@pytest.mark.parametrize("kind", EXPORTS)
def test_onnx_takes_other_sizes(train, handgrad, kind):
    Path("v.txt").write_text(VERSE)
    reviews().to_csv("r.csv", index=False)
    np.savez("a.npz", **running_signs())
    train(QUICK, *EXPORTS[kind].split())
    outcome = handgrad("export", "run")
    assert not outcome.failed, outcome.err
    trained, session = load("run"), onnxruntime.InferenceSession("run/export/model.onnx")
    inputs = trained.preparation.data_shape.example(3, None if kind == "lenet" else 21)
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    np.testing.assert_allclose(
        session.run(None, feed)[0], trained.model(*inputs).detach(), atol=1e-4
    )


def test_the_weights_load_into_plain_torch(train, handgrad):
    train(QUICK, "model.proj_size=8")
    assert "--no-onnx" in handgrad("export", "run").err
    assert not handgrad("export", "run", "--no-onnx", "--output", "out").failed
    assert "exists" in handgrad("export", "run", "--no-onnx", "--output", "out").err
    plain = nn.ModuleDict(
        {"recurrent": nn.LSTM(8, 64, batch_first=True, proj_size=8), "output": nn.Linear(8, 10)}
    )
    plain.load_state_dict(torch.load("out/state_dict.pt", weights_only=True))
    scaler = json.loads(Path("out/preparation.json").read_text())["scaler"]
    images = 16 * torch.rand(5, 8, 8)
    h, _ = plain["recurrent"]((images - scaler["mean"][0]) / scaler["std"][0])
    wanted = load("run").predict(images).filter(like="p(")
    np.testing.assert_allclose(plain["output"](h[:, -1]).softmax(1).detach(), wanted, atol=1e-5)


def test_a_run_notices_an_edited_cell(train, handgrad, monkeypatch):
    def step(a_i, a_f, a_g, a_o, c_prev):
        *gates, c, _ = lstm.step(a_i, a_f, a_g, a_o, c_prev)
        return *gates, c, gates[-1] * c

    train(QUICK)
    monkeypatch.setattr(
        lstm.LSTM, "equations", replace(lstm.EQUATIONS, step=step, step_backward=None)
    )
    for command in ("evaluate", "resume"):
        assert "LSTM's equations are not those" in handgrad(command, "run").err
    train(QUICK, folder="edited")
    assert "has no export" in handgrad("export", "edited", "--no-onnx").err


NET = """
from pathlib import Path
from torch import nn
Path("imported").touch()

class Net(nn.Sequential):
    def __init__(self, input_size, output_size, width):
        first, last = nn.Linear(input_size, width), nn.Linear(width, output_size)
        super().__init__(nn.Flatten(), first, nn.Tanh(), last)
"""


def test_the_users_own_model_runs_only_when_trusted(train, handgrad, monkeypatch):
    Path("mine/model").mkdir(parents=True)
    Path("mine/my_net.py").write_text(NET)
    Path("mine/model/net.yaml").write_text("name: my_net:Net\nwidth: 16\n")
    metrics = train("--config-dir", "mine", "model=net", "model.width=20")
    assert metrics["test/acc"] > 0.8
    Path("imported").unlink()
    monkeypatch.delitem(sys.modules, "my_net")
    assert not handgrad("report", "run").failed
    assert "--trust my_net" in handgrad("evaluate", "run").err
    assert not Path("imported").exists()
    assert evaluated(handgrad, "--trust", "mine/my_net.py")["test/acc"] == metrics["test/acc"]
    Path("v.txt").write_text(VERSE)
    outcome = handgrad("train", "-cd", "mine", "model=net", "data=text", "data.path=v.txt")
    assert "fails on this data's inputs, int64 (2, 64)" in outcome.err


def test_predicting_imports_no_lightning(train):
    train(QUICK, "model=mlp")
    np.save("x.npy", np.zeros((2, 8, 8)))
    code = (
        "import sys; from handgrad.scripts.main import main; main(['predict', 'run', 'x.npy']);"
        "assert not {'lightning', 'hydra', 'pandas', 'torchvision'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
