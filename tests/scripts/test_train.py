import csv
import errno
import json
import os
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
import yaml
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from torch.utils._python_dispatch import TorchDispatchMode

from handgrad.errors import UserError
from handgrad.storage.files import write_text
from support import events, idx_files, scalars

MODELS = ["mlp", "lenet", "rnn", "gru", "lstm"]


def test_defaults_learn_digits_and_leave_a_whole_run_folder(handgrad):
    outcome = handgrad("train", "trainer=cpu")
    (run,) = Path("outputs/lstm_digits").iterdir()
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["test/acc"] >= 0.96
    assert f"--logdir {run}" in outcome.out
    assert f"{metrics['test/acc']:.4f}" in outcome.out
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["name"], config["model"]["name"]) == ("lstm_digits", "lstm")
    best, last = (
        torch.load(run / "checkpoints" / f"{n}.ckpt", weights_only=True) for n in ("best", "last")
    )
    assert best["config"] == config
    assert (best["epoch"] + 1, last["epoch"] + 1) == (
        metrics["best/epoch"],
        config["trainer"]["max_epochs"],
    )
    assert metrics["val/loss"] == pytest.approx(min(scalars(run, "val/loss").values()))
    tags = events(run).Tags()
    name = "model.recurrent.weight_hh_l0"
    assert {"train/loss", "grad_norm/total", f"grad_norm/{name}"} <= set(tags["scalars"])
    assert {f"grad/{name}", f"grad_log10/{name}", f"weight/{name}"} <= set(tags["histograms"])
    assert max(scalars(run, "grad_norm/total")) == last["global_step"] - 1


@pytest.mark.parametrize("model", MODELS)
def test_the_seed_decides_the_metrics(train, model):
    extra = [] if model in ("mlp", "lenet") else ["model.num_layers=2"]
    words = [f"model={model}", "model.dropout=0.1", *extra]
    runs = [train(*words, f"seed={seed}", folder=f"run{n}") for n, seed in enumerate([1, 1, 2])]
    for metrics in runs:
        del metrics["train/seconds"]
    assert runs[0] == runs[1] != runs[2]


class WithoutTorchKernels(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        words = ("convolution", "conv2d", "pool", "batch_norm", "rnn", "lstm", "gru")
        if any(word in function.__name__ for word in words):
            raise AssertionError(f"{function} is one of torch's own kernels")
        return function(*args, **kwargs or {})


@pytest.fixture
def without_torch_kernels(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("this is one of torch's own kernels")

    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):  # these dissolve before dispatch
        for owner in (torch, torch._VF):
            monkeypatch.setattr(owner, name, refuse)
            monkeypatch.setattr(owner, f"{name}_cell", refuse)
    with WithoutTorchKernels():
        yield


@pytest.mark.parametrize("engine", ["autograd", "manual"])
@pytest.mark.parametrize("model", MODELS)
def test_written_out_engines_train_without_torchs_kernels(
    train, without_torch_kernels, model, engine
):
    extra = ["model.batch_norm=true"] if model in ("mlp", "lenet") else []
    assert train(f"model={model}", f"model.engine={engine}", *extra)["val/acc"] > 0.5
    assert json.loads(Path("run/run.json").read_text())["engine"] == engine


@pytest.mark.parametrize("model", ["lenet", "torch_gru"])
def test_that_ban_on_kernels_has_teeth(train, without_torch_kernels, model):
    with pytest.raises(AssertionError, match="torch's own kernels"):
        train(f"model={model}")


@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn"])
def test_float64_losses_equal_the_torch_baselines(handgrad, kind):
    words = [f"model={kind},torch_{kind}", "trainer.precision=64-true", "trainer.max_epochs=5"]
    assert not handgrad("train", "-m", *words, "trainer=cpu", "run_dir=both").failed
    for tag in ("train/loss", "val/loss"):
        ours, theirs = (scalars(run, tag) for run in Path("both").glob("?_model=*"))
        assert len(ours) >= 5
        assert ours == pytest.approx(theirs, abs=1e-6, rel=0)


@pytest.mark.parametrize(
    "words",
    [
        "optimizer=sgd trainer.gradient_clip_val=1 optimizer.weight_decay=1e-4 model=mlp",
        "optimizer=adamw optimizer.warmup=0.1 trainer.accumulate_grad_batches=2 model=gru",
        "trainer.precision=bf16-mixed trainer.gradient_clip_val=1 model.engine=manual",
        "trainer.monitor=val/acc model.initial_state=learned model.orthogonal=1 gradients=full",
    ],
)
def test_other_settings_learn(train, words):
    assert train(*words.split(), "trainer.max_epochs=3")["val/acc"] > 0.6


def test_early_stopping_tests_the_best_checkpoint(train):
    words = ["model=mlp", "optimizer.lr=0.03", "optimizer.schedule=constant", "trainer.patience=2"]
    metrics = train(*words, "trainer.max_epochs=50")
    assert metrics["train/epochs"] == metrics["best/epoch"] + 2 < 50
    shorter = train(*words, f"trainer.max_epochs={metrics['best/epoch']}", folder="shorter")
    assert shorter["test/loss"] == metrics["test/loss"]


def test_sweep_ends_in_a_table_and_every_run_has_the_same_hparams(handgrad):
    outcome = handgrad("train", "model=mlp,gru", "-m", "seed=0,1", "trainer.max_epochs=1")
    (sweep,) = Path("outputs/sweep").iterdir()
    with (sweep / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["model"], row["runs"]) for row in rows] == [("mlp", "2"), ("gru", "2")]
    found = [json.loads(f.read_text())["test/acc"] for f in sweep.glob("*model=gru*/metrics.json")]
    assert float(rows[1]["test/acc mean"]) == pytest.approx(fmean(found))
    assert f"{fmean(found):.4f} ± {stdev(found):.4f}" in outcome.out
    sessions = []
    for run in sweep.glob("?_*"):
        content = events(run).PluginTagToContent("hparams")["_hparams_/session_start_info"]
        hparams = parse_session_start_info_plugin_data(content).hparams
        sessions.append({key: value.WhichOneof("kind") for key, value in hparams.items()})
        assert "hp_metric" not in events(run).Tags()["scalars"]
        assert len(scalars(run, "test/acc")) == 1
    assert sessions == [sessions[0]] * 4


def test_one_bad_job_does_not_lose_the_others(handgrad):
    words = ["model=mlp", "model.activation=gelu,relu", "trainer.max_epochs=1", "run_dir=sweep"]
    outcome = handgrad("train", "-m", *words)
    assert outcome.failed
    assert "unknown activation 'gelu'" in outcome.err
    assert "0 (1 failed)" in outcome.out
    assert Path("sweep/1_model.activation=relu/metrics.json").exists()


@pytest.mark.parametrize(
    "name", ["数据/a b", "café(1)", "a=b,c", "2024.10", "it's", "${x}", "a\\", "[x]", "~/x"]
)
def test_paths_work_as_the_shell_hands_them_over(handgrad, monkeypatch, tmp_path, name):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    root = Path(name).expanduser()
    root.mkdir(parents=True)
    for file, content in idx_files().items():
        (root / file).write_bytes(content)
    words = ["train", "model=mlp", "data=mnist", f"data.root={name}", "trainer.max_epochs=1"]
    assert not handgrad(*words, f"run_dir={name}/one").failed
    assert not handgrad(*words, f"run_dir={name}/sweep", "-m").failed
    stored = yaml.safe_load((root / "one/config.yaml").read_text())["data"]["root"]
    assert stored == str(Path(name).expanduser().absolute())
    assert (root / "sweep/results.csv").exists()


def test_an_existing_run_is_never_overwritten(handgrad, train):
    metrics = train("model=mlp")
    outcome = handgrad("train", "run_dir=run")
    assert outcome.failed
    assert "run is in use" in outcome.err
    assert json.loads(Path("run/metrics.json").read_text()) == metrics


def test_a_failed_write_keeps_the_old_file(monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_text(Path("file"), "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="No space left"):
        write_text(Path("file"), "new")
    assert [(file.name, file.read_text()) for file in Path().iterdir()] == [("file", "old")]
