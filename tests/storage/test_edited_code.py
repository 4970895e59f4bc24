"""A stored run notices an edit that matters, and no other."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from handgrad.models import MLP
from handgrad.models.layers import activations, losses
from handgrad.models.recurrent import lstm
from handgrad.storage import sweeps
from handgrad.storage.trained import load
from support import ROOT, edit

NET = """
from torch import nn
from squashing import squash

class Net(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, x):
        return squash(super().forward(x.flatten(1)))
"""
HELPER = "LIMIT = 50\ndef squash(z):\n    return z.clamp(max=LIMIT)\n"
OWN = ["-cd", "mine", "model=own", "gradients=none"]
TRUST = ["--trust", "mine/edited_net.py"]


@pytest.fixture(autouse=True)
def _own_model():
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/own.yaml").write_text("name: edited_net:Net")
    Path("mine/edited_net.py").write_text(NET)
    Path("mine/squashing.py").write_text(HELPER)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("edited_net.py", NET.replace("return squash", "return -squash")),
        ("squashing.py", HELPER.replace("50", "-1")),
        ("squashing.py", HELPER + "LIMIT -= 51\n"),
    ],
)
def test_every_command_refuses_an_edit_and_the_kept_copy_still_works(train, handgrad, file, text):
    stored = train(*OWN)
    Path("mine", file).write_text(text)
    for words in (["evaluate"], ["export"], ["predict", "x.npz"], ["sample"], ["resume"]):
        outcome = handgrad(words[0], "run", *words[1:], *TRUST)
        assert outcome.failed
        assert f"{file} has changed" in outcome.err
        assert "--trust run/source/edited_net.py" in outcome.err
    assert Path("run/source/squashing.py").read_text() == HELPER
    assert "--trust" in handgrad("evaluate", "run").err
    scores = handgrad("evaluate", "run", "--json", "--trust", "run/source/edited_net.py")
    assert json.loads(scores.out)["test/loss"] == pytest.approx(stored["test/loss"])


def test_comments_layout_and_unused_code_do_not_count(train, handgrad):
    train(*OWN)
    additions = (
        "import os\nSIZE = 3\nclass Other(Net): size = SIZE\nif __name__ == '__main__': Other()"
    )
    tidied = NET.replace("(64, 10)", "(\n64,  # pixels\n10)")
    Path("mine/edited_net.py").write_text(f'"""My net."""{tidied}{additions}')
    assert not handgrad("resume", "run", "trainer.max_epochs=2", *TRUST).failed


def test_a_model_in_a_package(train, handgrad):
    Path("mine/parts").mkdir()
    Path("mine/parts/net.py").write_text(NET.replace("from squashing", "from .squashing"))
    shutil.move("mine/squashing.py", "mine/parts")
    Path("mine/model/own.yaml").write_text("name: parts.net:Net")
    train(*OWN)
    Path("mine/parts/squashing.py").write_text(HELPER.replace("50", "-1"))
    refusal = handgrad("evaluate", "run", "--trust", "mine/parts/net.py").err
    assert "parts/squashing.py has changed" in refusal
    assert not handgrad("evaluate", "run", "--trust", "run/source/parts/net.py").failed


def test_two_runs_with_files_of_one_name_each_get_their_own(train):
    train(*OWN, folder="first")
    Path("mine/squashing.py").write_text(HELPER.replace("50", "-1"))
    train(*OWN, folder="second")
    first, second = (load(run, f"{run}/source/edited_net.py").model for run in ("first", "second"))
    x = 100 * torch.randn(9, 64)
    assert (first(x).max(), second(x).max()) == (50, -1)


def test_a_sweep_trains_an_edited_model_again_and_keeps_the_rows_apart(handgrad):
    sweep = ["train", "-m", *OWN, "trainer=cpu", "trainer.max_epochs=1", "run_dir=sweep"]
    handgrad(*sweep, "seed=0,1")
    assert handgrad(*sweep, "seed=0,1").out.count("has finished") == 2
    Path("mine/squashing.py").write_text(HELPER.replace("50", "-9"))
    outcome = handgrad(*sweep, "seed=0,1,2")
    assert not outcome.failed
    assert "has finished" not in outcome.out
    old, new = csv.DictReader(Path("sweep/results.csv").read_text().splitlines())
    assert (old["runs"], new["runs"]) == ("2", "3")
    assert float(old["test/acc mean"]) > 0.8 > 0.2 > float(new["test/acc mean"])


@pytest.mark.parametrize(
    ("function", "old", "new", "named"),
    [
        (activations.relu, "where(off, 0, z)", "where(off, 0, z).clamp(max=1e4)", "relu()"),
        (MLP.forward, "self.output(a)", "self.output(a).tanh()", "code for this model"),
        (losses.cross_entropy, ".mean()", ".sum()", "the loss"),
    ],
)
def test_an_edit_to_handgrads_own_code_is_noticed(
    train, handgrad, monkeypatch, function, old, new, named
):
    train("model=mlp", "gradients=none")
    edit(monkeypatch, function, old, new)
    assert named in handgrad("resume", "run", "trainer.max_epochs=2").err


def test_a_run_uses_an_edit_in_the_layers_file_and_says_so():
    for package in ROOT.glob("*/__init__.py"):
        shutil.copytree(package.parent, Path("copy/handgrad", package.parent.name))
    file = Path("copy/handgrad/models/layers/activations.py")
    file.write_text(file.read_text().replace("a = where(off, 0, z)", "a = 0 * z"))
    command = [sys.executable, "copy/handgrad/scripts/train.py", "model=mlp", "trainer=cpu"]
    command += ["trainer.max_epochs=1", "gradients=none", "run_dir=run"]
    out = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": "copy"}, text=True)
    assert "edited: relu(); the written code runs" in out
    assert json.loads(Path("run/run.json").read_text())["edited"] == ["relu"]
    assert json.loads(Path("run/metrics.json").read_text())["test/acc"] < 0.2


def test_so_is_one_inside_the_users_own_model(train, handgrad, monkeypatch):
    Path("mine/edited_net.py").write_text(
        "from handgrad.models import MLP\n"
        "class Net(MLP):\n"
        "    def __init__(self): super().__init__(64, [8], 10)\n"
    )
    train(*OWN)
    edit(monkeypatch, MLP.forward, "self.output(a)", "-self.output(a)")
    assert "gives other answers" in handgrad("evaluate", "run", *TRUST).err


def test_a_file_that_is_imported_by_its_name_is_kept_too(train):
    by_name = "import importlib\nsquash = importlib.import_module('squashing').squash"
    Path("mine/edited_net.py").write_text(NET.replace("from squashing import squash", by_name))
    train(*OWN)
    assert Path("run/source/squashing.py").exists()


def test_an_edit_that_shows_only_on_large_values_has_no_export(train, handgrad, monkeypatch):
    edit(monkeypatch, activations.relu, "where(off, 0, z)", "where(off, 0, z).clamp(max=1e4)")
    edit(monkeypatch, lstm.step, "f * c_prev + i * g", "(f * c_prev + i * g).clamp(-50, 50)")
    for model in ("mlp", "lstm"):
        train(f"model={model}", "model.engine=autograd", "gradients=none", folder=model)
        assert "has no export" in handgrad("export", model, "--no-onnx").err
    assert handgrad("compare", "lstm", "--engine", "autograd").failed


def test_a_sweep_trains_again_after_an_edit_to_handgrad(handgrad, monkeypatch):
    sweep = ["train", "-m", "model=mlp", "gradients=none", "trainer.max_epochs=1", "run_dir=sweep"]
    handgrad(*sweep)
    monkeypatch.setattr(sweeps, "package_hash", lambda: "edited")
    assert "has finished" not in handgrad(*sweep).out
