"""From the name that a user gives to a device that works."""

import torch

from handgrad.devices import nvidia
from handgrad.errors import UserError, unknown

NAMES = ("auto", "cpu", "gpu", "cuda", "mps")


def choose_device(name: str) -> torch.device:
    """`auto` is a CUDA GPU if one can be used, and otherwise the CPU. `gpu` and `cuda` are one."""
    if name not in NAMES:
        raise unknown("device", name, NAMES)
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("mps needs a Mac's GPU, and PyTorch finds none: use cpu")
        return torch.device("mps")
    if nvidia.is_usable():
        return torch.device("cuda")
    if name == "auto":
        return torch.device("cpu")
    cause = nvidia.obstacle() or "PyTorch finds none: use cpu"
    raise UserError(f"{name} needs a CUDA GPU, but {cause}")


def unused_gpu(name: str) -> list[str]:
    """A line for the user, if `auto` takes the CPU although the machine has an NVIDIA GPU."""
    if name != "auto" or nvidia.is_usable() or nvidia.is_hidden():
        return []
    cause = nvidia.obstacle()
    return [f"this runs on the CPU, because {cause}"] if cause else []
