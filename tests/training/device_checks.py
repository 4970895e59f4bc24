"""What must hold on any device. The right answers are those of the same run on the CPU.

test_on_a_gpu.py runs these on CUDA, and pretend_checks.py on a pretend device. Each of the two
gives the fixture `device`, with these attributes:

    type            the type of its torch.device
    engines         the engines that `auto` may give a recurrent layer
    forbid_waits    a function: after True, a wait for the host is an error, until False
"""

import json
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback

import samples
from handgrad.datamodules import base
from handgrad.gradients.board import Board
from handgrad.storage.trained import load
from handgrad.training import run as run_module
from handgrad.training.checkpoints import Checkpoints
from handgrad.training.task import Task
from support import ROOT, events, scalars

# Each has about six batches in an epoch.
DATA = {
    "images": "data=image_folder data.path=photos data.size=8 data.batch_size=5",
    "table": "data=table data.path=plants.csv data.target=kind data.batch_size=16",
    "values": "data=table data.path=plants.csv data.target=mass data.batch_size=16",
    "sentences": "data=table data.path=reviews.csv data.target=verdict data.batch_size=16",
    "series": "data=series data.path=tides.csv data.target=level data.window=4 data.batch_size=16",
    "text": "data=text data.path=verse.txt data.steps=4 data.batch_size=32",
    "step labels": "data=arrays data.path=signs.npz data.batch_size=12",
    "step values": "data=arrays data.path=sums.npz data.batch_size=12",
}
DISTORTED = "data.shift=1 data.rotate=10 data.zoom=0.1 data.flip=true"

# Every model and every kind of data, with the settings that lead to other code.
RUNS = [
    ("images", f"model=lenet model.batch_norm=true {DISTORTED}"),
    ("images", "model=lenet model.batch_norm=true model.engine=manual optimizer=sgd"),
    ("images", "model=textbook_lenet"),
    ("table", "model=mlp trainer.accumulate_grad_batches=2 data.batch_size=6"),
    ("values", "model=textbook_mlp"),
    ("sentences", "model=lstm model.bidirectional=true"),
    ("sentences", "model=window_mlp"),
    ("sentences", "model=textbook_rnn"),
    ("sentences", "model=cell model.cell=lem model.bidirectional=true"),
    ("series", "model=chrono_lstm"),
    ("series", "model=textbook_lstm"),
    ("series", "model=torch_rnn"),
    ("text", "model=rnn model.engine=manual"),
    ("text", "model=cell model.cell=slstm model.initial_state=learned"),
    ("step labels", "model=gru model.num_layers=2"),
    ("step labels", "model=torch_lstm"),
    ("step values", "model=peephole_lstm"),
    ("step values", "model=torch_gru"),
]
LOG_EVERY = 3


@pytest.fixture(autouse=True)
def sample_files():
    samples.pictures("photos")
    samples.plants().to_csv("plants.csv", index=False)
    samples.reviews(120).to_csv("reviews.csv", index=False)
    samples.tides(160).to_csv("tides.csv", index=False)
    Path("verse.txt").write_text(samples.VERSE[:900])
    signs = samples.running_signs(100, steps=4)
    np.savez("signs.npz", **signs)
    np.savez("sums.npz", **signs | {"y": signs["x"][:, :, 0].cumsum(axis=1)})


@pytest.fixture(autouse=True)
def few_pictures(request, monkeypatch):
    """Drawing takes longer than these runs train, and so does sampling after each epoch."""
    if "pictures" not in request.node.name:
        monkeypatch.setattr(Board, "pictures", lambda *_: None)
        monkeypatch.setattr(run_module, "show_mistakes", lambda *_: None)
        monkeypatch.setattr(run_module, "show_filters", lambda *_: None)
        monkeypatch.setattr("handgrad.training.samples.SAMPLE_TOKENS", 5)


class WithoutWaits(Callback):
    """Forbids waiting in each step that does not log, up to the arrival of the next batch."""

    def __init__(self, device):
        self.device = device
        self.steps = 0

    def on_train_start(self, trainer, task):
        assert task.device.type == self.device.type

    def on_train_batch_start(self, trainer, task, batch, index):
        self.device.forbid_waits(False)
        step, accumulated = trainer.global_step, trainer.accumulate_grad_batches
        ends_the_epoch = index + accumulated >= trainer.num_training_batches
        # The first step is probed, and sets up what the later ones use.
        if step > 0 and (step + 1) % LOG_EVERY != 0 and not ends_the_epoch:
            self.device.forbid_waits(True)
            self.steps += 1

    def on_exception(self, trainer, task, exception):
        self.device.forbid_waits(False)


@pytest.fixture
def train_there(train, device, monkeypatch):
    """Trains on the device. Unless `may_wait`, only the steps that log may wait for the host."""

    def call(*words, folder="run", may_wait=False):
        make_trainer = run_module.Run._make_trainer
        without_waits = WithoutWaits(device)

        def watched_trainer(*arguments):
            trainer = make_trainer(*arguments)
            if not may_wait:
                trainer.log_every_n_steps = LOG_EVERY
                trainer.callbacks.insert(0, without_waits)
            return trainer

        with monkeypatch.context() as patch:
            patch.setattr(run_module.Run, "_make_trainer", watched_trainer)
            metrics = train(*words, "trainer.accelerator=gpu", folder=folder)
        assert may_wait or without_waits.steps >= 2
        return metrics

    return call


def settings(data, words):
    """Gradients are measured at every step, and probed and written at the first and the last."""
    chosen = dict(word.split("=") for word in f"{DATA[data]} {words}".split())
    rarely = ["gradients.points=1", "gradients.probes=1"]
    return [*(f"{key}={value}" for key, value in chosen.items()), *rarely]


def scores(metrics):
    return {key: value for key, value in metrics.items() if key.startswith(("val/", "test/"))}


def assert_like_the_cpus(found, right, rel=2e-3):
    """Rounding differs from device to device, and a few steps of training enlarge that."""
    assert scores(found) == pytest.approx(scores(right), rel=rel)
    for key in right.keys() & {"train/acc", "train/mae", "train/perplexity", "gradient/peak"}:
        assert found[key] == pytest.approx(right[key], rel=rel)


@pytest.mark.parametrize(("data", "words"), RUNS)
def test_a_run_equals_the_cpus_and_never_waits(train, train_there, data, words):
    found = train_there(*settings(data, words))
    assert_like_the_cpus(found, train(*settings(data, words), folder="cpu"))
    for tag in events("cpu").Tags()["scalars"]:
        if tag.startswith(("delta_norm/", "grad_norm/")) or "spectral_radius" in tag:
            # Batch norm leaves some gradients that are nothing but rounding.
            first = pytest.approx(scalars("cpu", tag)[0], rel=1e-3, abs=1e-6)
            assert scalars("run", tag)[0] == first, tag


def test_these_runs_cover_every_model():
    models = {file.stem for file in ROOT.glob("conf/model/*.yaml")}
    assert {words.split()[0].removeprefix("model=") for _, words in RUNS} == models
    assert {data for data, _ in RUNS} == set(DATA)


def test_a_planted_wait_is_noticed(train_there, monkeypatch):
    def output(task, stage, inputs, first):
        return task(*inputs) + inputs[0].sum().item()

    monkeypatch.setattr(Task, "output", output)
    with pytest.raises(RuntimeError, match="synchronizing"):
        train_there(*settings("table", "model=mlp"))


def test_large_batches_are_checked_early_and_not_kept(train_there, monkeypatch):
    monkeypatch.setattr("handgrad.training.divergence.MOST_KEPT", 1)
    with pytest.raises(RuntimeError, match="synchronizing"):
        train_there(*settings("table", "model=mlp"))


@pytest.mark.parametrize(
    ("data", "words"), [("images", f"model=mlp {DISTORTED}"), ("step labels", "model=rnn")]
)
def test_data_that_does_not_fit_is_sent_without_waiting(
    train, train_there, monkeypatch, data, words
):
    monkeypatch.setattr(base, "SHARE_OF_GPU", 0)
    found = train_there(*settings(data, words))
    assert_like_the_cpus(found, train(*settings(data, words), folder="cpu"))


def test_data_that_fits_is_batched_on_the_device(train_there, device, monkeypatch):
    made_on = set()

    def transfer(data, batch, *_):
        made_on.add(batch[0].device.type)
        return batch

    monkeypatch.setattr(base.Data, "transfer_batch_to_device", transfer)
    train_there(*settings("images", f"model=mlp {DISTORTED}"))
    assert made_on == {device.type}


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision(train, train_there, precision):
    words = settings("step labels", "model=lstm")
    # A loss scaler waits at every step, to learn whether the gradient overflowed.
    may_wait = precision == "16-mixed"
    found = train_there(*words, f"trainer.precision={precision}", may_wait=may_wait)
    right = train(*words, folder="cpu")
    assert found["test/loss"] == pytest.approx(right["test/loss"], rel=0.05)
    assert found["test/loss"] != pytest.approx(right["test/loss"], rel=1e-6)


def test_torchs_lstm_does_not_use_float16_without_a_loss_scaler(train_there):
    dtypes = set()

    def note(module, inputs, output):
        if type(module) is torch.nn.LSTM and output[0].data.device.type != "cpu":
            dtypes.add(output[0].data.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        train_there(*settings("step labels", "model=torch_lstm trainer.precision=bf16-mixed"))
    assert dtypes == {torch.float32}


def test_a_run_records_the_engine_that_trained_it(train_there, device, monkeypatch):
    def test_with_another_engine(task):
        task.model.recurrent.engine = "autograd"

    monkeypatch.setattr(Task, "on_test_start", test_with_another_engine)
    train_there(*settings("text", "model=rnn"))
    assert json.loads(Path("run/run.json").read_text())["engine"] in device.engines


def test_watching_does_not_change_the_run(train_there):
    words = settings("series", "model=torch_lstm model.num_layers=2 model.dropout=0.5")
    watched = train_there(*words)
    unwatched = train_there(*words, "gradients=none", folder="unwatched")
    assert scores(watched) == pytest.approx(scores(unwatched), rel=1e-6)


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    ("data", "words"), [("text", "model=gru model.dropout=0.3"), ("values", "model=mlp")]
)
def test_a_resumed_run_equals_an_uninterrupted_one(handgrad, train_there, monkeypatch, data, words):
    words = settings(data, words)
    whole = train_there(*words, folder="whole", may_wait=True)
    save = Checkpoints._save

    def save_and_crash(checkpoints, trainer, *arguments):
        save(checkpoints, trainer, *arguments)
        if trainer.global_step == 2:
            raise Crash

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "_save", save_and_crash)
        with pytest.raises(Crash):
            train_there(*words, "trainer.checkpoint_minutes=0", may_wait=True)
    outcome = handgrad("resume", "run", "trainer.checkpoint_minutes=2")
    assert "Going on from step 2" in outcome.out
    resumed = json.loads(Path("run/metrics.json").read_text())
    assert_like_the_cpus(resumed, whole, rel=1e-6)


def test_a_run_goes_from_the_cpu_to_the_device_and_back(handgrad, train):
    words = [*settings("values", "model=mlp optimizer.schedule=constant"), "trainer.patience=9"]
    train(*words)
    for epochs, accelerator in ((2, "gpu"), (3, "cpu")):
        changes = f"trainer.max_epochs={epochs}", f"trainer.accelerator={accelerator}"
        assert not handgrad("resume", "run", *changes).failed
    right = train(*words, "trainer.max_epochs=3", folder="cpu")
    assert_like_the_cpus(json.loads(Path("run/metrics.json").read_text()), right)


@pytest.mark.parametrize("minutes", [2, 0])
def test_divergence_is_found_where_it_began(handgrad, minutes):
    """The loss fails some steps before it is read, in a layer that is not the first."""
    words = settings("table", "model=mlp optimizer=adam optimizer.lr=1e11")
    words += ["model.hidden_sizes=[16,16,16,16]"]
    words += ["trainer.max_epochs=1", f"trainer.checkpoint_minutes={minutes}"]
    errors, saved = {}, {}
    for name in ("cpu", "gpu"):
        outcome = handgrad("train", *words, f"trainer={name}", f"run_dir={name}")
        errors[name] = outcome.err.partition(";")[0]
        files = Path(name).glob("checkpoints/*")
        saved[name] = [torch.load(file, "cpu")["global_step"] for file in files]
    assert "not finite at step 1," in errors["cpu"]
    assert errors["gpu"] == errors["cpu"]
    assert saved["gpu"] == saved["cpu"]


@pytest.mark.parametrize(
    ("data", "words", "file"),
    [("sentences", "model=gru", "reviews.csv"), ("series", "model=torch_lstm", "tides.csv")],
)
def test_evaluate_and_predict(handgrad, train, device, data, words, file):
    metrics = train(*settings(data, words))
    evaluated = json.loads(handgrad("evaluate", "run", "--device", "gpu", "--json").out)
    assert evaluated == pytest.approx({key: metrics[key] for key in evaluated}, rel=1e-5)
    assert "test/loss" in evaluated
    found, right = (
        pd.read_csv(StringIO(handgrad("predict", "run", file, "--device", name).out))
        for name in ("gpu", "cpu")
    )
    pd.testing.assert_frame_equal(found, right, rtol=1e-5, atol=1e-5)
    assert next(load("run", device="gpu").model.parameters()).device.type == device.type


def test_sample(handgrad, train):
    train(*settings("text", "model=lstm"))
    found, right = (
        handgrad("sample", "run", "--prompt", "one", "--length", 20, "--device", name).out
        for name in ("gpu", "cpu")
    )
    assert found == right
    assert len(found) == len("one") + 20 + len("\n")


def test_pictures(train_there):
    train_there(*settings("images", "model=lenet"))
    tags = events("run").Tags()
    assert {"test/confusion", "feature_maps/lenet.features.conv1"} <= set(tags["images"])
    assert "grad/model.lenet.features.conv1.weight" in tags["histograms"]


def test_pictures_of_a_recurrent_classifier(train_there, device):
    train_there(*settings("sentences", "model=rnn"))
    assert "test/confusion" in events("run").Tags()["images"]
    assert json.loads(Path("run/run.json").read_text())["engine"] in device.engines
