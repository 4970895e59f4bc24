"""The choice among the GPU's forms, made on the CPU with planted ones."""

import json
import shutil
from pathlib import Path

import planted_forms as planted
import pytest
import torch

from handgrad.compiler import back_ends, cuda
from handgrad.compiler.cuda import trial, verdicts
from handgrad.devices.cache import keeping_verdicts_in
from handgrad.errors import UserError
from handgrad.models import LSTM, Recurrent
from plain_cells import Normalised
from support import assert_same, twins


@pytest.fixture
def plant(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(back_ends, "back_end", lambda device_type: cuda)

    def as_a_new_process(*kinds):
        monkeypatch.setattr(verdicts, "_chosen", {})
        monkeypatch.setattr(verdicts, "forms", lambda: [kind() for kind in kinds])

    return as_a_new_process


def run_lstm(engine="auto"):
    ours, theirs = twins(LSTM, 3, 5, engine=engine, dtype=torch.float32)
    assert_same(ours, theirs, torch.randn(6, 4, 3), atol=1e-5)
    return ours.engine_used


def chosen():
    (form,) = verdicts._chosen.values()
    return form.name


def test_the_fastest_right_form_is_taken_and_the_verdict_kept(plant, capsys, monkeypatch):
    kinds = planted.Slow, planted.WrongBackward, planted.Crashing, planted.Raising, planted.Right
    plant(*kinds)
    assert (run_lstm(), chosen()) == ("compiled", "right")
    _, wrong, crashing, raising = capsys.readouterr().err.splitlines()
    assert "wrong form of a cell is left out, as its numbers are wrong, by 1.0e-03" in wrong
    assert "crashing form of a cell is left out, as it crashed with status 11" in crashing
    assert "an illegal memory access" in raising

    plant(*kinds)
    monkeypatch.setattr(verdicts, "try_forms", None)
    assert (run_lstm(), chosen()) == ("compiled", "right")
    monkeypatch.setattr(torch, "__version__", "another")
    plant(*kinds)
    with pytest.raises(TypeError, match="not callable"):  # it is tried again
        run_lstm()


def test_with_no_right_form_the_python_loop_runs(plant, capsys, monkeypatch):
    monkeypatch.setattr(trial, "TIME_LIMIT", 1)
    plant(planted.Hanging)
    assert run_lstm() == "manual"
    assert (
        "hanging form of a cell is left out, as it did not finish in 1 s" in capsys.readouterr().err
    )
    with pytest.raises(UserError, match="none of its kernels passed"):
        run_lstm("compiled")
    layer = Recurrent(Normalised(3, 5))
    layer(torch.randn(6, 4, 3))
    assert layer.engine_used == "autograd"
    assert "none of its kernels passed" in layer.obstacle


def test_a_trial_that_cannot_start_leaves_no_verdict(plant, capsys, monkeypatch):
    monkeypatch.setattr(trial, "START_LIMIT", 0.01)
    plant(planted.Right)
    assert run_lstm() == "manual"
    assert "a second process could not use the GPU" in capsys.readouterr().err
    assert not list(Path("cache").rglob("*.json"))


def test_a_run_keeps_its_choice_when_the_machine_would_choose_another(plant):
    plant(planted.Right, planted.Slow)
    with keeping_verdicts_in(Path("run")):
        run_lstm()
    (file,) = Path("cache/handgrad/kernels").glob("*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"form": "slow"}))

    plant(planted.Right, planted.Slow)
    run_lstm()
    assert chosen() == "slow"
    for _ in range(2):
        plant(planted.Right, planted.Slow)
        with keeping_verdicts_in(Path("run")):
            run_lstm()
        assert chosen() == "right"
        shutil.rmtree("cache")
