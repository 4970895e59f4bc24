"""Activations a = f(z). Each backward gives the layer's δ = f′(z) ⊙ ∂J/∂a."""

import torch
from torch import Tensor, exp, expm1, nn, where
from torch.nn import functional as F

from handgrad.models.layers.operation import Layer, Operation, Result


def sigmoid(z: Tensor) -> Result:
    e = exp(where(z >= 0, -z, z))  # e^−|z|, which cannot overflow
    a = where(z >= 0, 1, e) / (1 + e)  # 1 / (1 + e^−z)
    return a, (a,)


def sigmoid_backward(da: Tensor, a: Tensor) -> tuple[Tensor, ...]:
    delta = da * a * (1 - a)  # σ′ is at most 1/4
    return (delta,)


def tanh(z: Tensor) -> Result:
    m = expm1(where(z >= 0, -2 * z, 2 * z))  # e^−2|z| − 1, which stays exact near z = 0
    a = where(z >= 0, -m, m) / (2 + m)  # (e^z − e^−z) / (e^z + e^−z)
    return a, (a,)


def tanh_backward(da: Tensor, a: Tensor) -> tuple[Tensor, ...]:
    delta = da * (1 - a**2)
    return (delta,)


def relu(z: Tensor) -> Result:
    off = z <= 0
    a = where(off, 0, z)
    return a, (off,)


def relu_backward(da: Tensor, off: Tensor) -> tuple[Tensor, ...]:
    delta = where(off, 0, da)
    return (delta,)


def leaky_relu(z: Tensor, slope: float) -> Result:
    on = z > 0
    a = where(on, z, slope * z)
    return a, (on, slope)


def leaky_relu_backward(da: Tensor, on: Tensor, slope: float) -> tuple[Tensor, ...]:
    delta = where(on, da, slope * da)
    return (delta,)


def elu(z: Tensor, alpha: float) -> Result:
    on = z > 0
    z_off = where(on, 0, z)  # keeps large z out of the exponential
    a = where(on, z, alpha * expm1(z_off))  # α (e^z − 1) below zero
    return a, (on, z_off, alpha)


def elu_backward(da: Tensor, on: Tensor, z_off: Tensor, alpha: float) -> tuple[Tensor, ...]:
    delta = where(on, da, da * alpha * exp(z_off))
    return (delta,)


class Sigmoid(Layer):
    twin = nn.Sigmoid
    operation = Operation(sigmoid, sigmoid_backward, kernel=torch.sigmoid)

    def forward(self, z: Tensor) -> Tensor:
        return self.operation(self.engine, z)


class Tanh(Layer):
    twin = nn.Tanh
    operation = Operation(tanh, tanh_backward, kernel=torch.tanh)

    def forward(self, z: Tensor) -> Tensor:
        return self.operation(self.engine, z)


class ReLU(Layer):
    twin = nn.ReLU
    operation = Operation(relu, relu_backward, kernel=torch.relu)

    def forward(self, z: Tensor) -> Tensor:
        return self.operation(self.engine, z)


class LeakyReLU(Layer):
    twin = nn.LeakyReLU
    operation = Operation(leaky_relu, leaky_relu_backward, kernel=F.leaky_relu)

    def __init__(self, negative_slope: float = 0.01, *, engine: str = "auto") -> None:
        super().__init__(engine=engine)
        self.negative_slope = negative_slope

    def forward(self, z: Tensor) -> Tensor:
        return self.operation(self.engine, z, self.negative_slope)


class ELU(Layer):
    twin = nn.ELU
    operation = Operation(elu, elu_backward, kernel=F.elu)

    def __init__(self, alpha: float = 1.0, *, engine: str = "auto") -> None:
        super().__init__(engine=engine)
        self.alpha = alpha

    def forward(self, z: Tensor) -> Tensor:
        return self.operation(self.engine, z, self.alpha)


ACTIVATIONS: dict[str, type[Layer]] = {
    "sigmoid": Sigmoid,
    "tanh": Tanh,
    "relu": ReLU,
    "leaky_relu": LeakyReLU,
    "elu": ELU,
}
