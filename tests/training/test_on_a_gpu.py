"""The device checks on CUDA, and what only a real GPU can show."""

from types import SimpleNamespace

import pytest
import torch

import device_checks as checks
from device_checks import *  # noqa: F403
from handgrad.devices.choice import unused_gpu
from handgrad.training.task import Task

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]


@pytest.fixture
def device():
    def forbid_waits(forbid):
        torch.cuda.set_sync_debug_mode("error" if forbid else "default")

    yield SimpleNamespace(type="cuda", engines={"manual", "compiled"}, forbid_waits=forbid_waits)
    forbid_waits(False)


@pytest.mark.parametrize("model", ["mlp", "lenet", "rnn", "gru", "lstm"])
def test_on_a_gpu(train, model):
    assert train(f"model={model}", "trainer=gpu", "trainer.max_epochs=5")["val/acc"] > 0.8


def test_auto_takes_the_gpu(handgrad):
    assert "device cuda" in handgrad("train", "model=mlp", "trainer.max_epochs=1").out
    assert unused_gpu("auto") == []


def test_torchs_lstm_computes_in_full_float32(train_there, monkeypatch):
    """TF32 would give errors of about 1e-4."""
    errors = []

    def on_train_start(task):
        layer, x = torch.nn.LSTM(256, 256).double(), torch.randn(8, 64, 256).double()
        right = layer(x)[0]
        found = layer.float().cuda()(x.float().cuda())[0]
        errors.append((found.cpu() - right).abs().max().item())

    monkeypatch.setattr(Task, "on_train_start", on_train_start)
    train_there(*checks.settings("series", "model=torch_lstm"))
    assert errors[0] < 2e-5


def test_loader_workers_send_without_waiting(train, train_there):
    words = checks.settings("sentences", "model=gru")
    found = train_there(*words, "data.num_workers=1")
    checks.assert_like_the_cpus(found, train(*words, folder="cpu"))


def test_running_out_of_memory_is_one_line(handgrad, monkeypatch):
    monkeypatch.setattr(Task, "output", lambda *_, **__: torch.empty(2**40, device="cuda"))
    outcome = handgrad("train", "model=mlp", "trainer=gpu")
    assert outcome.failed
    assert outcome.err.splitlines()[-1].startswith("error: out of memory: lower data.batch_size")
