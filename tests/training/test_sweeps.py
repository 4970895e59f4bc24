import csv
import sys
from math import log10
from pathlib import Path

import pytest
import yaml

from handgrad.pages.sweep_plot import draw
from handgrad.pages.sweep_table import Row
from processes import TRAIN, begin, end, free_port, metrics

SMALL = [
    "model=mlp",
    "gradients=none",
    "trainer.accelerator=cpu",
    "trainer.max_epochs=1",
    "run_dir=sweep",
]


def table():
    with Path("sweep/results.csv").open() as file:
        return list(csv.DictReader(file))


def test_running_again_skips_what_has_finished(handgrad):
    assert not handgrad("train", "-m", *SMALL, "optimizer.lr=0.01,0.02").failed
    (Path("sweep/1_optimizer.lr=0.02") / "metrics.json").unlink()  # as a kill would leave it
    first = table()
    outcome = handgrad("train", "-m", *SMALL, "optimizer.lr=0.005,0.01,0.02")
    assert (outcome.out.count("has finished"), outcome.out.count("Going on from")) == (1, 1)
    assert [row["test/loss mean"] for row in table()[1:]] == [
        row["test/loss mean"] for row in first
    ]
    assert Path("sweep/results.png").exists()
    second = table()
    other = handgrad("train", "-m", *SMALL, "optimizer.lr=0.01,0.02", "data.batch_size=64")
    assert "has finished" not in other.out
    assert table()[:3] == [row | {"data.batch_size": "32"} for row in second]
    assert [(row["data.batch_size"], row["runs"]) for row in table()[3:]] == [("64", "1")] * 2


def test_a_bug_in_one_job_does_not_lose_the_others(handgrad):
    Path("model").mkdir()
    Path("model/fussy.yaml").write_text("name: fussy:Net\nwidth: 1")
    Path("fussy.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, width): super().__init__(nn.Flatten(), nn.Linear(64, 10 "
        "// width))\n"
    )
    outcome = handgrad("train", "-m", "-cd", ".", *SMALL, "model=fussy", "model.width=0,1")
    assert "first: ZeroDivisionError" in outcome.err
    assert [row["runs"] for row in table()] == ["0", "1"]


@pytest.mark.parametrize("monitor", ["val/loss", "val/acc"])
def test_optuna_searches_towards_better(handgrad, monitor):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.sampler.seed=0"]
    lr = "optimizer.lr=tag(log,interval(1e-6,1e-2))"
    outcome = handgrad("train", "-m", *SMALL, *search, lr, f"trainer.monitor={monitor}")
    assert not outcome.failed, outcome.err
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())["best_params"]
    winner = max(table(), key=lambda row: float(row["val/acc mean"]))
    assert best["optimizer.lr"] == pytest.approx(float(winner["optimizer.lr"]), rel=1e-3)


@pytest.mark.parametrize(
    "words",
    [
        "hydra/launcher=joblib hydra.launcher.n_jobs=2",
        *(
            pytest.param(words, marks=pytest.mark.long)
            for words in (
                "hydra/launcher=submitit_local",
                "hydra/launcher=submitit_local trainer=ddp",
                "hydra/launcher=joblib hydra.launcher.n_jobs=2 trainer=ddp",
                "hydra/sweeper=optuna hydra.sweeper.n_trials=2 "
                "hydra/sweeper/sampler=grid trainer=ddp",
                "trainer=ddp",
            )
        ),
    ],
)
def test_launchers(words):
    _, err = end(begin("train", "-m", *SMALL, *words.split(), "model.activation=gelu,relu"), 1)
    assert "1 of the sweep's jobs failed, first: unknown activation 'gelu'" in err
    (run,) = Path("sweep").glob("*=relu")
    assert metrics(run)["test/acc"] > 0.8
    assert sorted(row["runs"] for row in table()) == ["0", "1"]


@pytest.mark.long
def test_a_sweep_under_torchrun():
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
    ]
    out, _ = end(begin(*SMALL[:-1], "seed=0,1", "--multirun", command=[*command, TRAIN]))
    assert out.count("device cpu × 2") == 2
    assert len(list(Path("outputs").glob("sweep/*/*/metrics.json"))) == 2
    assert len(list(Path("outputs").glob("sweep/*"))) == 1


def test_a_different_sweep_keeps_the_earlier_rows(handgrad):
    assert not handgrad("train", "-m", *SMALL, "model.activation=tanh,elu").failed
    first = [row["test/loss mean"] for row in table()]
    assert not handgrad("train", "-m", *SMALL, "optimizer.lr=0.02,0.03", "seed=0,1").failed
    assert [(row["model.activation"], row["optimizer.lr"], row["runs"]) for row in table()] == [
        ("tanh", "0.01", "1"),
        ("elu", "0.01", "1"),
        ("relu", "0.02", "2"),
        ("relu", "0.03", "2"),
    ]
    assert [row["test/loss mean"] for row in table()[:2]] == first


@pytest.mark.parametrize("values", [["a"], ["1", "2", "3"]], ids=["dots", "lines"])
def test_a_log_panel_marks_the_mean_that_the_table_gives(tmp_path, values):
    runs = [{"peak": 1.0}, {"peak": 9999.0}]
    rows = [Row({"key": value}, runs, [tmp_path]) for value in values]
    lines = draw(rows, ["peak"], "Sweep").axes[0].lines
    (mean,) = (line for line in lines if line.get_marker() != "o")
    marked = mean.get_xdata() if len(values) == 1 else mean.get_ydata()
    assert list(marked) == pytest.approx([log10(5000)] * len(values))


def test_a_job_that_was_resumed_with_other_settings_is_not_taken_for_the_old_one(handgrad):
    handgrad("train", "-m", *SMALL, "optimizer.lr=0,0.01")
    handgrad("resume", "sweep/0_optimizer.lr=0", "optimizer.lr=0.02", "trainer.max_epochs=3")
    Path("sweep/1_optimizer.lr=0.01/job.json").write_text("")
    assert not handgrad("train", "-m", *SMALL, "optimizer.lr=0,0.01").failed
    accuracy = {float(row["optimizer.lr"]): float(row["test/acc mean"]) for row in table()}
    assert accuracy[0] < 0.3 < 0.8 < min(accuracy[0.01], accuracy[0.02])
