"""What handgrad tells cuDNN, seen without a GPU."""

import pytest
import torch

from handgrad.devices.random_state import random_state_kept
from handgrad.training.precision import computing_in

GPU = torch.device("cuda")


def test_tf32_is_off_during_a_run_and_then_as_it_was():
    assert torch.backends.cudnn.allow_tf32
    with computing_in("32-true", torch.nn.LSTM(2, 2), GPU):
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("draws", [0, 1])
def test_a_gpus_random_state_is_set_only_if_it_moved(monkeypatch, draws):
    """Setting it would seed cuDNN's dropout afresh."""
    state, restored = torch.tensor([7]), []
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: state.clone())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda old, device: restored.append(int(old)))
    with random_state_kept([GPU, torch.device("cpu")]):
        state += draws
        drawn_within = torch.rand(3)
    assert restored == [7] * draws
    assert torch.equal(torch.rand(3), drawn_within)
