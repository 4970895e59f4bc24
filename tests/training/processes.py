"""handgrad in processes of its own, as a user starts it."""

import ctypes
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

from support import ROOT

HANDGRAD = [sys.executable, "-c", "from handgrad.scripts.main import main; main()"]
TRAIN = ROOT / "scripts/train.py"


def begin(*words, command=HANDGRAD, env=None, **options):
    return subprocess.Popen(
        [*command, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"MARK": str(Path.cwd())} | (env or {}),
        **options,
    )


def end(process, status=0):
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, out + err
    return out, err


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.0005)


def left_behind(seconds=8):
    """The processes that this test started and that still live after a while."""
    mark, deadline = f"MARK={Path.cwd()}\0".encode(), time.monotonic() + seconds
    while True:
        found = []
        for file in Path("/proc").glob("[0-9]*/environ"):
            try:
                if mark in file.read_bytes():
                    found.append(file.parent.name)
            except OSError:
                continue
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.1)


def without_privilege():
    """For `preexec_fn`: root would write to a read-only folder all the same."""
    pr_capbset_drop, cap_dac_override = 24, 1
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def checkpoint(run, name="last"):
    return torch.load(Path(run, "checkpoints", f"{name}.ckpt"), weights_only=True)


def metrics(run, starting=("test/", "val/", "best/", "train/acc", "train/loss", "train/epochs")):
    found = json.loads(Path(run, "metrics.json").read_text())
    return {name: value for name, value in found.items() if name.startswith(starting)}


def assert_identical(run, other):
    for name in ("last", "best"):
        ours, theirs = (checkpoint(folder, name)["state_dict"] for folder in (run, other))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert metrics(run) == metrics(other)
