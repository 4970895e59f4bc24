"""LeNet-5, a convolutional network, from its weights to its last gradient.

A convolution slides a small window over an image, and applies the same weights, the kernel, at
every place. Each kernel gives one output channel: a map of where its pattern occurs. A pooling
then halves the map's height and width. This is the modern form, with ReLU and max pooling.

The loss L is one number that says how wrong the network is, and `dv` means the gradient ∂L/∂v,
which has the shape of v. `@` is the matrix product and `*` multiplies element by element. Images
and maps are (batch, channels, height, width). Loops make the windows easy to see, and slow to run.

Train it with `handgrad train model=textbook_lenet`. Check it: `handgrad compare textbook_lenet`.
"""

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable


class LeNet(nn.Module):
    def __init__(self, colours: int = 1, classes: int = 10) -> None:
        super().__init__()
        shapes = [  # (output channels, input channels, window height, window width)
            (6, colours, 5, 5),
            (16, 6, 5, 5),
            (120, 16, 5, 5),  # from here on a window covers its whole input, as in an MLP's layer
            (84, 120, 1, 1),
            (classes, 84, 1, 1),
        ]
        self.W = nn.ParameterList()
        self.b = nn.ParameterList()
        for outputs, inputs, height, width in shapes:
            # ReLU sets half of its values to zero, and the 2 makes up for that.
            scale = (2 / (inputs * height * width)) ** 0.5
            self.W.append(scale * torch.randn(outputs, inputs, height, width))
            self.b.append(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        """From images x (batch, colours, 32, 32) to a score for each class (batch, classes).

        Each `apply` runs a `forward` below. Later, `loss.backward()` runs their `backward`s in
        reverse order, and hands each one's dx to the next. `ctx` carries values between the two.
        """
        if x.shape[2:] != (32, 32):
            raise ValueError(f"LeNet needs 32 × 32 images, got {tuple(x.shape)}: resize them")
        W, b = self.W, self.b
        a = ReLU.apply(Convolution.apply(x, W[0], b[0]))  # (batch, 6, 28, 28)
        a = MaxPooling.apply(a)  # (batch, 6, 14, 14)
        a = ReLU.apply(Convolution.apply(a, W[1], b[1]))  # (batch, 16, 10, 10)
        a = MaxPooling.apply(a)  # (batch, 16, 5, 5)
        a = ReLU.apply(Convolution.apply(a, W[2], b[2]))  # (batch, 120, 1, 1)
        a = ReLU.apply(Convolution.apply(a, W[3], b[3]))  # (batch, 84, 1, 1)
        z = Convolution.apply(a, W[4], b[4])  # (batch, classes, 1, 1)
        return z.flatten(1)


class Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x: Tensor, W: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(x, W, b)
        batch, _, height, width = x.shape
        outputs, _, K, _ = W.shape  # the window is K × K
        kernels = W.flatten(1)  # (outputs, inputs · K · K)
        z = x.new_empty(batch, outputs, height - K + 1, width - K + 1)
        for row in range(z.shape[2]):
            for column in range(z.shape[3]):
                window = x[:, :, row : row + K, column : column + K]  # (batch, inputs, K, K)
                z[:, :, row, column] = window.flatten(1) @ kernels.T + b  # (batch, outputs)
        return z

    @staticmethod
    @once_differentiable  # we give first derivatives only, so asking for second ones is an error
    def backward(ctx, dz: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Takes the gradient of the result of `forward`, and returns one for each argument."""
        x, W, b = ctx.saved_tensors
        dx, dW, db = torch.zeros_like(x), torch.zeros_like(W), torch.zeros_like(b)
        kernels, K = W.flatten(1), W.shape[2]
        for row in range(dz.shape[2]):
            for column in range(dz.shape[3]):
                window = x[:, :, row : row + K, column : column + K]
                delta = dz[:, :, row, column]  # (batch, outputs)
                # Every window used the same W and b, so the gradients from all windows add up.
                dW += (delta.T @ window.flatten(1)).reshape(W.shape)
                db += delta.sum(dim=0)
                # The windows overlap, so a pixel collects a gradient from each one that it is in.
                d_window = (delta @ kernels).reshape(window.shape)
                dx[:, :, row : row + K, column : column + K] += d_window
        return dx, dW, db


class MaxPooling(torch.autograd.Function):
    """A 2 × 2 window moves two pixels at a time, and keeps the largest of its four values."""

    @staticmethod
    def forward(ctx, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        y = x.new_empty(batch, channels, height // 2, width // 2)
        ctx.winners, ctx.x_shape = {}, x.shape
        for row in range(y.shape[2]):
            for column in range(y.shape[3]):
                window = x[:, :, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2]
                largest, winner = window.flatten(2).max(dim=2)  # the winner is 0, 1, 2 or 3
                y[:, :, row, column] = largest  # (batch, channels)
                ctx.winners[row, column] = winner
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx, dy: Tensor) -> Tensor:
        dx = dy.new_zeros(ctx.x_shape)
        for (row, column), winner in ctx.winners.items():
            # Only the winner reached y, so it gets the whole gradient and the other three get 0.
            won = nn.functional.one_hot(winner, 4)  # (batch, channels, 4): 1 for the winner
            d_four = won * dy[:, :, row, column].unsqueeze(2)
            d_window = d_four.reshape(len(dy), -1, 2, 2)  # (batch, channels, 2, 2)
            dx[:, :, 2 * row : 2 * row + 2, 2 * column : 2 * column + 2] = d_window
        return dx


class ReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        return z.clamp(min=0)  # a = max(z, 0)

    @staticmethod
    @once_differentiable
    def backward(ctx, da: Tensor) -> Tensor:
        (z,) = ctx.saved_tensors
        return torch.where(z > 0, da, 0)  # the slope is 1 where z is positive, and 0 elsewhere
