"""Where devices differ in the numbers that they compute with."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor


@cache
def has_float64(device: torch.device) -> bool:
    """Apple's GPUs do not."""
    if device.type in ("cpu", "cuda"):
        return True
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def in_float64(tensor: Tensor) -> Tensor:
    """The tensor as float64. If its device has no float64, the result is on the CPU."""
    return tensor.double() if has_float64(tensor.device) else tensor.cpu().double()


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Within the block, cuDNN computes float32 with all of its digits.

    By default it rounds each factor to TF32, which has three digits, while torch's matrix products
    do not. torch.nn.LSTM and handgrad's LSTM would then run at different precisions.
    """
    if device.type != "cuda":
        yield
        return
    allowed_before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed_before
