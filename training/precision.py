"""Mixed precision on a processor that lacks the instructions for it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def any_cpu(precision: str) -> AbstractContextManager[Any]:
    """Under autocast, torch.nn.LSTM calls oneDNN without asking whether that has the precision.

    On a CPU, Lightning takes bfloat16 for both kinds of mixed precision.
    """
    uses_onednn = precision.endswith("mixed") and torch.backends.mkldnn.is_available()
    if uses_onednn and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    return nullcontext()
