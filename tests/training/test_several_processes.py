"""Real processes on loopback, against one process with the same total batch."""

import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from processes import (
    TRAIN,
    assert_identical,
    begin,
    checkpoint,
    end,
    free_port,
    left_behind,
    metrics,
    wait_until,
)
from samples import VERSE, reviews, running_signs, tides

EXACT = ["trainer.accelerator=cpu", "trainer.precision=64-true", "trainer.max_epochs=2"]
TASKS = {
    "images": "model=lenet data.shift=1 trainer.gradient_clip_val=1",
    "text": "model=gru data=text data.path=v.txt data.steps=8",
    "steps": "model=lstm data=arrays data.path=a.npz",
    "sentences": "model.bidirectional=true data=table data.path=r.csv data.target=verdict",
    "series": "model=mlp data=series data.path=t.csv data.target=level data.horizon=3",
}


@pytest.fixture(autouse=True)
def _data(_fresh_folder_and_seed):
    Path("v.txt").write_text(VERSE)
    np.savez("a.npz", **running_signs(203))
    reviews(301).to_csv("r.csv", index=False)
    gaps = tides()
    gaps.loc[::11, "level"] = np.nan
    gaps.to_csv("t.csv", index=False)


def scalars(run):
    events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    return {(tag, e.step): e.value for tag in events.Tags()["scalars"] for e in events.Scalars(tag)}


def assert_like_one_process(train, handgrad, run, words):
    train(*words, "data.batch_size=32", folder="one")
    torch.testing.assert_close(checkpoint(run)["state_dict"], checkpoint("one")["state_dict"])
    assert metrics(run) == pytest.approx(metrics("one"), rel=1e-6)
    evaluated = json.loads(handgrad("evaluate", run, "--json").out)
    assert evaluated == pytest.approx(metrics(run, "test/"), rel=1e-6)
    writers = {file.suffixes[-2] for file in Path(run).glob("events*[0-9]")}  # their process ids
    assert len(writers) == 1
    assert scalars(run) == pytest.approx(scalars("one"), rel=1e-4, abs=1e-9)


@pytest.mark.parametrize(
    "task",
    [name if name == "steps" else pytest.param(name, marks=pytest.mark.long) for name in TASKS],
)
def test_two_processes_equal_one(train, handgrad, task):
    words = [*TASKS[task].split(), *EXACT]
    out, _ = end(begin("train", "trainer=ddp", *words, "data.batch_size=16"))
    assert out.count("Run folder") == 1
    (run,) = Path("outputs").glob("*/*")
    assert_like_one_process(train, handgrad, run, words)


@pytest.mark.parametrize(
    "launcher",
    ["srun", *(pytest.param(name, marks=pytest.mark.long) for name in ("torchrun", "by hand"))],
)
def test_two_nodes_equal_one_process(train, handgrad, launcher):
    words, port = [*TASKS["text"].split(), *EXACT], str(free_port())
    nodes = []
    for node in "01":
        command, env = [sys.executable, TRAIN], {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        if launcher == "torchrun":
            place = [
                "--nnodes=2",
                f"--node-rank={node}",
                "--master-addr=127.0.0.1",
                f"--master-port={port}",
            ]
            command[1:1], env = ["-m", "torch.distributed.run", *place], {}
        elif launcher == "srun":
            slurm = {"JOB_ID": "7", "STEP_ID": "0", "NTASKS": "2", "NNODES": "2", "LOCALID": "0"}
            slurm |= {
                "PROCID": node,
                "NODEID": node,
                "NODELIST": "127.0.0.1",
                "NTASKS_PER_NODE": "1",
            }
            env = {f"SLURM_{key}": value for key, value in slurm.items()} | {"MASTER_PORT": port}
        else:
            command.append("trainer.num_nodes=2")
            env["NODE_RANK"] = node
        nodes.append(begin(*words, "data.batch_size=16", command=command, env=env))
    assert [bool(end(process)[0]) for process in nodes] == [True, False]
    (run,) = Path("outputs").glob("*/*")
    assert_like_one_process(train, handgrad, run, words)


@pytest.mark.long
@pytest.mark.parametrize("victim", ["supervisor", "worker"])
def test_a_kill_leaves_no_process_and_the_run_resumes(victim):
    words = [
        "train",
        "trainer=ddp",
        "trainer.accelerator=cpu",
        "model.dropout=0.3",
        "trainer.max_epochs=4",
    ]
    words += [*TASKS["text"].split(), "data.batch_size=4"]
    end(begin(*words, "run_dir=whole"))
    process = begin(*words, "trainer.checkpoint_minutes=0", "run_dir=run")
    wait_until(Path("run/checkpoints/best.ckpt").exists, process)
    workers = [pid for pid in left_behind(seconds=0) if int(pid) != process.pid]
    os.kill(process.pid if victim == "supervisor" else int(workers[-1]), signal.SIGKILL)
    _, err = end(process, -9 if victim == "supervisor" else 1)
    assert victim == "supervisor" or "killed by signal 9" in err
    assert not left_behind()
    end(begin("resume", "run", "trainer.checkpoint_minutes=2"))
    assert_identical("run", "whole")


@pytest.mark.long
@pytest.mark.parametrize(
    ("words", "message"),
    [("optimizer.lr=1e9 optimizer=sgd model=mlp", "not finite"), ("run_dir=.", "is in use")],
)
def test_a_mistake_is_one_line_under_ddp(words, message):
    _, err = end(begin("train", "trainer=ddp", "trainer.accelerator=cpu", *words.split()), 1)
    (line,) = (line for line in err.splitlines() if not line.startswith("Waiting"))
    assert message in line
