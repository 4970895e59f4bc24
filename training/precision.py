"""Mixed precision on a processor that lacks the instructions for it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from handgrad.private_apis.torch_devices import onednn_has_bfloat16


def avoid_unsupported_kernels(precision: str) -> AbstractContextManager[Any]:
    """Turn oneDNN off within the block, if it cannot compute in this mixed precision.

    Under autocast, torch.nn.LSTM calls oneDNN without checking that, and fails. Only bfloat16
    matters, because on a CPU Lightning uses it for both kinds of mixed precision.
    """
    uses_onednn = precision.endswith("mixed") and torch.backends.mkldnn.is_available()
    if uses_onednn and not onednn_has_bfloat16():
        return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    return nullcontext()
