"""2-D convolution: one small linear layer, shared by every window of the image.

Indices: c input channel, o output channel, (i, j) place in the kernel, (h, w) place in the output.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from handgrad.errors import UserError, require_positive
from handgrad.models.initialisation import torch_default_
from handgrad.models.layers.operation import Layer, Operation, Result
from handgrad.models.layers.windows import Pair, pair, windows, windows_backward


def convolution(x: Tensor, W: Tensor, b: Tensor | None, stride: Pair, padding: Pair) -> Result:
    rows, columns = padding
    x = F.pad(x, (columns, columns, rows, rows))  # zeros all round
    u = windows(x, (W.shape[2], W.shape[3]), stride)  # (batch, c, i, j, h, w)
    z = torch.einsum("ocij,...cijhw->...ohw", W, u)
    if b is not None:
        z = z + b[:, None, None]
    return z, (u, W, x.shape, stride, padding)


def convolution_backward(
    delta: Tensor, u: Tensor, W: Tensor, x_shape: torch.Size, stride: Pair, padding: Pair
) -> tuple[Tensor, ...]:
    rows, columns = padding
    db = torch.einsum("...ohw->o", delta)
    dW = torch.einsum("...ohw,...cijhw->ocij", delta, u)  # shared, so summed over all windows
    du = torch.einsum("ocij,...ohw->...cijhw", W, delta)
    dx = windows_backward(du, x_shape, stride)
    dx = F.pad(dx, (-columns, -columns, -rows, -rows))  # cut the border off again
    return dx, dW, db


class Conv2d(Layer):
    """Equal to `torch.nn.Conv2d`, without dilation or groups."""

    twin = nn.Conv2d
    operation = Operation(convolution, convolution_backward, kernel=F.conv2d)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Pair,
        stride: int | Pair = 1,
        padding: int | Pair = 0,
        *,
        bias: bool = True,
        engine: str = "auto",
    ) -> None:
        super().__init__(engine=engine)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.padding = pair(kernel_size), pair(stride), pair(padding)
        require_positive(in_channels=in_channels, out_channels=out_channels)
        require_positive(kernel_size=min(self.kernel_size), stride=min(self.stride))
        if min(self.padding) < 0:
            raise UserError(f"padding cannot be negative, got {padding}")
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        torch_default_(self.weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() not in (3, 4) or x.shape[-3] != self.in_channels:  # einsum would broadcast
            raise RuntimeError(
                f"Conv2d: expected input of shape ([batch,] {self.in_channels}, height, width), "
                f"got {tuple(x.shape)}"
            )
        return self.operation(self.engine, x, self.weight, self.bias, self.stride, self.padding)

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, {self.kernel_size}"
        return f"{sizes}, stride={self.stride}, padding={self.padding}"
