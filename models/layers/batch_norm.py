"""Batch normalisation: give each feature mean β and deviation γ over the batch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from handgrad.errors import UserError, require_positive
from handgrad.models.layers.operation import Layer, Operation, Result


class Running(NamedTuple):
    """Moving averages of the batches' statistics, which stand in for them at test time."""

    mean: Tensor
    var: Tensor
    momentum: float


def update(running: Running, mu: Tensor, var: Tensor, n: int) -> None:
    unbiased_var = var * n / (n - 1)
    running.mean.add_(running.momentum * (mu - running.mean))
    running.var.add_(running.momentum * (unbiased_var - running.var))


def batch_norm(
    z: Tensor, gamma: Tensor, beta: Tensor, running: Running, training: bool, eps: float
) -> Result:
    z = z.movedim(1, -1).to(gamma.dtype)  # (batch, ..., features)
    batch = tuple(range(z.dim() - 1))  # an image's pixels count as more of the batch
    if training:
        mu = z.mean(batch)
        var = ((z - mu) ** 2).mean(batch)
        update(running, mu.detach(), var.detach(), n=z.shape[:-1].numel())
    else:
        mu, var = running.mean, running.var
    sigma = torch.sqrt(var + eps)
    z_hat = (z - mu) / sigma
    y = gamma * z_hat + beta
    return y.movedim(-1, 1), (z_hat, sigma, gamma, batch, training)


def batch_norm_backward(
    dy: Tensor, z_hat: Tensor, sigma: Tensor, gamma: Tensor, batch: tuple[int, ...], training: bool
) -> tuple[Tensor, ...]:
    dy = dy.movedim(1, -1)
    dbeta = dy.sum(batch)
    dgamma = (dy * z_hat).sum(batch)
    dz_hat = dy * gamma
    dz = dz_hat / sigma
    if training:  # each z also moves the batch's μ and σ
        through_mu = dz_hat.mean(batch) / sigma
        through_sigma = z_hat * (dz_hat * z_hat).mean(batch) / sigma
        dz = dz - through_mu - through_sigma
    return dz.movedim(-1, 1), dgamma, dbeta


def _kernel(
    z: Tensor, gamma: Tensor, beta: Tensor, running: Running, training: bool, eps: float
) -> Tensor:
    return F.batch_norm(z, running.mean, running.var, gamma, beta, training, running.momentum, eps)


class BatchNorm(Layer):
    """Equal to `torch.nn.BatchNorm1d` and `BatchNorm2d`: features are the second dimension."""

    twin = nn.BatchNorm2d
    operation = Operation(batch_norm, batch_norm_backward, _kernel)

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float = 0.1, *, engine: str = "auto"
    ) -> None:
        super().__init__(engine=engine)
        require_positive(num_features=num_features)
        if momentum is None:
            raise UserError("BatchNorm keeps a moving average: give momentum as a number")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = nn.Parameter(torch.ones(num_features))  # γ
        self.bias = nn.Parameter(torch.zeros(num_features))  # β
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(self, z: Tensor) -> Tensor:
        if z.dim() < 2 or z.shape[1] != self.num_features:
            raise RuntimeError(
                f"BatchNorm: expected input of shape (batch, {self.num_features}, ...), "
                f"got {tuple(z.shape)}"
            )
        if self.training:
            if z.numel() <= self.num_features:
                raise ValueError("BatchNorm: training needs more than one value of each feature")
            self.num_batches_tracked += 1
        running = Running(self.running_mean, self.running_var, self.momentum)
        return self.operation(
            self.engine, z, self.weight, self.bias, running, self.training, self.eps
        )

    def extra_repr(self) -> str:
        return str(self.num_features)
