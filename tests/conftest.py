import json
import os
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from handgrad.scripts.main import main

pytest.register_assert_rewrite("device_checks")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Test processes share the cores, and threads that wait for each other on shared cores are slow.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _fresh_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class Outcome(NamedTuple):
    failed: bool
    out: str
    err: str


@pytest.fixture
def handgrad(capsys):
    """Runs the command in this process."""

    def call(*words):
        code = None
        try:
            main([str(word) for word in words])
        except SystemExit as exit:
            code = exit.code
        out, err = capsys.readouterr()
        return Outcome(bool(code), out, err + (code if isinstance(code, str) else ""))

    return call


@pytest.fixture
def train(handgrad, tmp_path):
    """Trains into `folder`, for one epoch unless told otherwise, and returns the metrics."""

    def call(*words, folder="run"):
        outcome = handgrad(
            "train", "trainer=cpu", "trainer.max_epochs=1", f"run_dir={folder}", *words
        )
        assert not outcome.failed, outcome.err
        return json.loads((tmp_path / folder / "metrics.json").read_text())

    return call
