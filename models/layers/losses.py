"""The losses J, each a mean over the batch. Their derivatives start the δ recursion."""

from functools import partial

import torch
from torch import Tensor, exp, log, nn
from torch.nn import functional as F

from handgrad.models.layers.operation import Layer, Operation, Result


def cross_entropy(z: Tensor, y: Tensor) -> Result:
    z = z - z.amax(dim=1, keepdim=True).detach()  # the same softmax, and e^z cannot overflow
    log_p = z - log(exp(z).sum(dim=1, keepdim=True))  # (batch, classes): log of the softmax
    J = -log_p.gather(1, y[:, None]).mean()
    return J, (log_p, y)


def cross_entropy_backward(dJ: Tensor, log_p: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    p = exp(log_p)
    one_hot = torch.zeros_like(p).scatter(1, y[:, None], 1)
    delta = dJ * (p - one_hot) / y.numel()
    return (delta,)


def squared_error(y_hat: Tensor, y: Tensor) -> Result:
    error = y_hat - y
    J = (error**2).mean()
    return J, (error,)


def squared_error_backward(dJ: Tensor, error: Tensor) -> tuple[Tensor, ...]:
    dy_hat = dJ * 2 * error / error.numel()
    dy = -dy_hat
    return dy_hat, dy


_kernel = partial(F.cross_entropy, ignore_index=-(2**63))  # by default it skips the label −100


def _at_least_float32(output: Tensor) -> Tensor:
    """Half precision is too coarse for a sum over the batch."""
    return output.to(torch.promote_types(output.dtype, torch.float32))


class CrossEntropyLoss(Layer):
    """Softmax and cross-entropy of scores (batch, classes, ...) for class numbers (batch, ...)."""

    twin = nn.CrossEntropyLoss
    operation = Operation(cross_entropy, cross_entropy_backward, _kernel)

    def forward(self, z: Tensor, y: Tensor) -> Tensor:
        if z.dim() < 2 or y.shape != z.shape[:1] + z.shape[2:]:
            raise ValueError(
                "expected scores (batch, classes, ...) and targets (batch, ...), "
                f"got {tuple(z.shape)} and {tuple(y.shape)}"
            )
        return self.operation(self.engine, _at_least_float32(z), y)


class MSELoss(Layer):
    """Mean squared error. Shapes must be equal: broadcasting here is nearly always a mistake."""

    twin = nn.MSELoss
    operation = Operation(squared_error, squared_error_backward, kernel=F.mse_loss)

    def forward(self, y_hat: Tensor, y: Tensor) -> Tensor:
        if y_hat.shape != y.shape:
            raise ValueError(
                f"expected targets of shape {tuple(y_hat.shape)}, got {tuple(y.shape)}"
            )
        return self.operation(self.engine, _at_least_float32(y_hat), y)
