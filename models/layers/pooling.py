"""Max and average pooling: one number for each window of each channel."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from handgrad.errors import require_positive
from handgrad.models.layers.operation import Layer, Operation, Result
from handgrad.models.layers.windows import Pair, pair, windows, windows_backward


def max_pool(x: Tensor, kernel: Pair, stride: Pair) -> Result:
    u = windows(x, kernel, stride).flatten(-4, -3)  # (batch, channel, pixel of window, h, w)
    y, winner = u.max(dim=-3)  # the first of equal pixels wins
    return y, (winner, x.shape, kernel, stride)


def max_pool_backward(
    dy: Tensor, winner: Tensor, x_shape: torch.Size, kernel: Pair, stride: Pair
) -> tuple[Tensor, ...]:
    """The winning pixel takes the whole gradient."""
    pixel = torch.arange(kernel[0] * kernel[1], device=dy.device).view(*kernel, 1, 1)
    won = pixel == winner[..., None, None, :, :]  # (batch, channel, i, j, h, w)
    du = torch.where(won, dy[..., None, None, :, :], 0)
    dx = windows_backward(du, x_shape, stride)
    return (dx,)


def average_pool(x: Tensor, kernel: Pair, stride: Pair) -> Result:
    u = windows(x, kernel, stride)  # (batch, channel, i, j, h, w)
    y = u.mean(dim=(-4, -3))
    return y, (x.shape, kernel, stride)


def average_pool_backward(
    dy: Tensor, x_shape: torch.Size, kernel: Pair, stride: Pair
) -> tuple[Tensor, ...]:
    """Every pixel of the window takes an equal share."""
    share = dy.new_full((*kernel, 1, 1), 1 / (kernel[0] * kernel[1]))
    du = share * dy[..., None, None, :, :]  # (batch, channel, i, j, h, w)
    dx = windows_backward(du, x_shape, stride)
    return (dx,)


class Pooling(Layer):
    """Windows do not overlap unless `stride` says so."""

    def __init__(
        self, kernel_size: int | Pair, stride: int | Pair | None = None, *, engine: str = "auto"
    ) -> None:
        super().__init__(engine=engine)
        self.kernel_size = pair(kernel_size)
        self.stride = self.kernel_size if stride is None else pair(stride)
        require_positive(kernel_size=min(self.kernel_size), stride=min(self.stride))

    def forward(self, x: Tensor) -> Tensor:
        return self.operation(self.engine, x, self.kernel_size, self.stride)

    def extra_repr(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}"


class MaxPool2d(Pooling):
    twin = nn.MaxPool2d
    operation = Operation(max_pool, max_pool_backward, kernel=F.max_pool2d)


class AvgPool2d(Pooling):
    twin = nn.AvgPool2d
    operation = Operation(average_pool, average_pool_backward, kernel=F.avg_pool2d)


POOLINGS = {"max": MaxPool2d, "average": AvgPool2d}
