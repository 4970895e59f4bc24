"""Each mistake gets one line with its cause, a non-zero exit, and leaves nothing behind."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import ROOT

MISTAKES = {
    "trian": "did you mean 'train'",
    "train model=lsmt": "did you mean 'lstm'",
    "train modle=lstm": "did you mean 'model'",
    "train data=cifar": "digits, fashion_mnist",
    "train experiment=nope": "unknown experiment",
    "train -m model=mlp,lsmt": "did you mean 'lstm'",
    "train lr=0.1": "did you mean 'optimizer.lr'",
    "train +lrr=2": "did you mean 'optimizer.lr'",
    "train +optimizer.lrr=2": "did you mean 'optimizer.lr'",
    "train +model.hiden_size=2": "did you mean 'model.hidden_size'",
    "train model=mlp model.hidden_size=3": "did you mean 'model.hidden_sizes'",
    "train trainer.epochs=3": "did you mean 'trainer.max_epochs'",
    "train optimizer.lr=abc": "optimizer.lr",
    "train optimizer.lr=-1": "optimizer.lr must be at least 0",
    "train optimizer.lr=nan": "optimizer.lr must be at least 0",
    "train optimizer.schedule=cosin": "did you mean 'cosine'",
    "train model.hidden_size=1.5": "model.hidden_size",
    "train model.hidden_size=0": "hidden_size must be greater than zero",
    "train model.hidden_size=1000000": "parameters",
    "train model.engine=manul": "did you mean 'manual'",
    "train model.dropout=1.5": "from 0 to 1",
    "train model=mlp model.hidden_sizes=64": "model.hidden_sizes",
    "train model=mlp model.hidden_sizes=64,32": "[ ] for a list",
    "train model=mlp model.dropout=2": "from 0 to 1",
    "train model=mlp model.batch_norm=true data.batch_size=1": "data.batch_size",
    "train model=lenet model.kernel_size=15": "lower kernel_size",
    "train model=torch_lstm model.initial_state=learned": "no learned initial state",
    "train data=table": "add data.path=",
    "train data=text data.path=absent.txt": "absent.txt does not exist",
    "train data=image_folder data.path=absent": "cannot read the folder",
    "train data.zoom=2": "zoom 0 to below 1",
    "predict absent x.csv": "cannot read absent",
    "predict . x.csv data.encodng=a": "did you mean 'data.encoding'",
    "export .": "has no checkpoints/best.ckpt",
    "train seed=1,2": "add -m",
    "train seed=-1": "seed",
    "train lstm": "write KEY=VALUE",
    "train --seed 3": "write KEY=VALUE",
    "train ~model": "no model is chosen",
    "train data.batch_size=0": "batch_size must be greater than zero",
    "train data.val_fraction=1": "val_fraction",
    "train data=mnist data.root=nowhere": "nowhere is not a folder",
    "train trainer.max_epochs=0": "trainer.max_epochs",
    "train trainer.precision=8": "trainer.precision",
    "train trainer.monitor=val/f1": "trainer.monitor",
    "train run_dir=/dev/null/run": "cannot write to",
    "train data.root=here": "the chosen data has no data.root",
    "train model=mlp model.hidden_sizes=[4,[1]]": "flat list",
    "train optimizer.lr=1e39": "optimizer.lr",
    "train gradients.include=(": "not a regular expression",
    "train gradients.include=decoder": "matches no parameter",
    "bench --shape 1,2": "STEPS,BATCH",
    "bench cell": "did you mean 'cells'",
    "bench --cell conv": "RecurrentLayer",
    "compare torch.nn:Linear": "must be made and called as",
    "describe -m seed=1,2": "leave out -m",
    "bench training --generated --data-root .": "choose one",
    "compare lsmt": "did you mean 'lstm'",
    "compare lstm --steps 0": "--steps",
    "compare lstm --dtype int8": "--dtype",
    "compare lstm --device abacus": "no device 'abacus'",
    "compare lstm --engine fast": "unknown engine",
    "compare absent:Cell": "cannot load absent:Cell",
    "compare gru --against lstm": "do not fit",
}
if not torch.cuda.is_available():
    MISTAKES["train trainer=gpu"] = "needs a CUDA GPU"
if not torch.backends.mps.is_available():
    MISTAKES["train trainer.accelerator=mps"] = "needs a Mac's GPU"


@pytest.mark.parametrize("command", MISTAKES)
def test_one_line(handgrad, command):
    outcome = handgrad(*command.split())
    assert outcome.failed
    assert MISTAKES[command] in outcome.err
    assert len(outcome.err.splitlines()) == 1
    assert not [path for path in Path().rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer: {lrr: 1}", "did you mean 'optimizer.lr'"),
        ("model: {hiden_size: 8}", "did you mean 'model.hidden_size'"),
        ("optimizer: {lr: abc}", "optimizer.lr"),
        ("optimizer: {lr: [", "not valid YAML"),
    ],
)
def test_mistakes_in_a_users_yaml(handgrad, text, message):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/typo.yaml").write_text(f"# @package _global_\n{text}\n")
    outcome = handgrad("train", "--config-dir", "mine", "experiment=typo")
    assert outcome.failed
    assert message in outcome.err


def test_a_script_answers_a_mistake_without_importing_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "scripts/train.py", "optimizer.lrr=1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith(
        "error: unknown key 'optimizer.lrr': did you mean 'optimizer.lr'?\n"
    )
    assert " torch\n" not in result.stderr
