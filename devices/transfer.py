"""Sending a tensor to a GPU without waiting for it.

Python queues work for a GPU and runs ahead. An ordinary copy waits until that queue is empty, and
the GPU then stands idle until Python has queued more. A copy from pinned memory, which the system
may not move, joins the queue like any other work.
"""

import torch
from torch import Tensor

from handgrad.devices.precision import has_float64


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device. float64 becomes float32 on a device that has no float64."""
    if tensor.device == device:
        return tensor
    if tensor.dtype == torch.float64 and not has_float64(device):
        tensor = tensor.float()
    # Apple's GPU shares the host's memory, so it has nothing to pin.
    if not tensor.is_cpu or device.type in ("cpu", "mps"):
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
