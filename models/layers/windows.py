"""The sliding windows that convolution and pooling share."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from handgrad.errors import UserError

Pair = tuple[int, int]


def pair(size: int | Sequence[int]) -> Pair:
    """A (height, width) from either that or one number for both."""
    if isinstance(size, str):
        raise UserError(f"give sizes as numbers, not as {size!r}")
    return (size[0], size[-1]) if isinstance(size, Sequence) else (int(size), int(size))


def windows(x: Tensor, kernel: Pair, stride: Pair) -> Tensor:
    """u[..., i, j, h, w] = x[..., h·stride + i, w·stride + j]: pixel (i, j) of window (h, w)."""
    u = x.unfold(-2, kernel[0], stride[0]).unfold(-2, kernel[1], stride[1])  # (..., h, w, i, j)
    return u.movedim((-2, -1), (-4, -3))  # (..., i, j, h, w)


def windows_backward(du: Tensor, x_shape: torch.Size, stride: Pair) -> Tensor:
    """A pixel collects the gradient of every window that it appears in."""
    kernel = du.shape[-4], du.shape[-3]
    dx = du.new_zeros(x_shape)
    dx_windows = windows(dx, kernel, stride)  # a view: adding to it adds to dx
    for i, j in product(range(kernel[0]), range(kernel[1])):
        dx_windows[..., i, j, :, :] += du[..., i, j, :, :]
    return dx
