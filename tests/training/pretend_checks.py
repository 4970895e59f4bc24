"""The device checks on a pretend device. test_on_a_pretend_device.py runs this in a new process."""

from types import SimpleNamespace

import pytest
import torch

import device_checks as checks
import pretend_device
from device_checks import *  # noqa: F403
from handgrad.devices.precision import has_float64
from handgrad.gradients.clipping import clip_by_norm_
from handgrad.gradients.statistics import norms
from handgrad.models.layers import CrossEntropyLoss
from handgrad.training.classification import certain_of_class_0
from handgrad.training.masking import masked_mean
from pretend_device import DEVICE, NAME, state


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """Makes the pretend device the one that "gpu" names."""

    def choose_device(name):
        return DEVICE if name == "gpu" else torch.device(name)

    for module in ("training.run", "training.evaluation", "storage.trained"):
        monkeypatch.setattr(f"handgrad.{module}.choose_device", choose_device)
    for module in ("training.run", "training.evaluation"):
        monkeypatch.setattr(f"handgrad.{module}.Trainer", pretend_device.Trainer)
    monkeypatch.setattr("handgrad.training.task.FUSING_DEVICES", ("cpu", NAME))
    forbidden = False

    def forbid_waits(forbid):
        nonlocal forbidden
        waits, state.waits = state.waits, []
        was_forbidden, forbidden = forbidden, forbid
        if was_forbidden and waits:
            raise RuntimeError(f"{len(waits)} synchronizing operations: {waits}")

    return SimpleNamespace(type=NAME, engines={"manual"}, forbid_waits=forbid_waits)


@pytest.fixture
def like_mps(device, monkeypatch):
    monkeypatch.setattr(state, "float64", False)
    monkeypatch.setattr("handgrad.training.task.FUSING_DEVICES", ("cpu",))
    has_float64.cache_clear()
    yield
    has_float64.cache_clear()


def test_the_pretend_device_refuses_to_mix_devices():
    there, here = torch.ones(2, device=DEVICE), torch.ones(2)
    for mixing in (lambda: there + here, lambda: here.sum().add_(there.sum())):
        with pytest.raises(RuntimeError, match="two devices"):
            mixing()


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: x * x.sum() + torch.tensor(2), 0),
        (lambda x: torch.ones(2).pin_memory().to(DEVICE, non_blocking=True), 0),
        (lambda x: torch.ones(2).pin_memory().to(DEVICE), 1),
        (lambda x: torch.ones(2).to(DEVICE, non_blocking=True), 1),
        (lambda x: torch.tensor([1.0], device=DEVICE), 1),
        (lambda x: bool(x.all()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[torch.tensor([1])], 1),
    ],
)
def test_the_pretend_device_counts_waits(action, waits):
    x = torch.ones(2, device=DEVICE)
    state.waits.clear()
    action(x)
    assert len(state.waits) == waits


@pytest.mark.parametrize("labels", [[2, -1, 0, -1, 1], [2, 1, 0, 0, 1], [-1] * 5])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_masked_loss_equals_torchs(labels, smoothing):
    """Label smoothing stands for an edited loss, in which a perfect answer costs something."""
    scores, y = torch.randn(5, 3, dtype=torch.float64, requires_grad=True), torch.tensor(labels)
    known = max(1, int((y >= 0).sum()))
    options = {"ignore_index": -1, "label_smoothing": smoothing, "reduction": "sum"}
    right = torch.nn.functional.cross_entropy(scores, y, **options) / known
    loss = torch.nn.CrossEntropyLoss(label_smoothing=smoothing) if smoothing else CrossEntropyLoss()
    there = scores.detach().to(DEVICE).requires_grad_()
    found, _ = masked_mean(loss, there, y.to(DEVICE), certain_of_class_0)
    found.backward()
    right.backward()
    torch.testing.assert_close([found.detach().cpu(), there.grad.cpu()], [right, scores.grad])


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("images", f"model=lenet {checks.DISTORTED}"),
        ("series", "model=lstm model.proj_size=8"),
        ("text", "model=rnn"),
        ("step values", "model=gru"),
    ],
)
def test_a_run_without_float64(train, train_there, like_mps, data, words):
    words = checks.settings(data, words)
    checks.assert_like_the_cpus(train_there(*words, may_wait=True), train(*words, folder="cpu"))


def test_a_stored_run_without_float64(handgrad, train, device, like_mps):
    checks.test_evaluate_and_predict(handgrad, train, device, "series", "model=rnn", "tides.csv")


def test_resuming_without_float64(handgrad, train, like_mps):
    checks.test_a_run_goes_from_the_cpu_to_the_device_and_back(handgrad, train)


def test_sampling_without_float64(handgrad, train, like_mps):
    checks.test_sample(handgrad, train)


def test_64_true_is_refused_without_float64(handgrad, like_mps):
    outcome = handgrad("train", "trainer=gpu", "trainer.precision=64-true")
    assert outcome.failed
    assert "has no float64" in outcome.err


@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e30])
def test_norms_and_clipping_keep_their_range_without_float64(like_mps, size):
    weight = torch.zeros(2, device=DEVICE)
    weight.grad = torch.tensor([3.0 * size, 4.0 * size]).to(DEVICE)
    assert norms([weight.grad]).item() == pytest.approx(5 * size, rel=1e-6, abs=0)
    clip_by_norm_([weight], 10)
    clipped = min(size, 2)
    assert weight.grad.tolist() == pytest.approx([3 * clipped, 4 * clipped], rel=1e-6, abs=0)
