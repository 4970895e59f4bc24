"""Which back end runs a schedule."""

from functools import cache
from importlib import import_module

import torch

from handgrad.compiler.request import BackEnd

NOT_READY = "on this GPU, where none of its kernels passed the check, or inside a CUDA graph"


@cache
def back_end(device_type: str) -> BackEnd:
    """Numba and Triton are slow to import, so each waits until it is needed."""
    return import_module(f"handgrad.compiler.{device_type}")


def unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why no back end can run there, as the end of "it cannot run ..."."""
    if device.type not in ("cpu", "cuda"):
        return f"on device {device}"
    if device.type == "cuda" and dtype == torch.float64:
        return "in float64 on CUDA"
    return None
