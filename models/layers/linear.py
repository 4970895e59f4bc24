"""The fully connected layer: z = W a + b, for each row a of a batch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from handgrad.errors import require_positive
from handgrad.models.initialisation import torch_default_
from handgrad.models.layers.operation import Layer, Operation, Result


def linear(a: Tensor, W: Tensor, b: Tensor | None) -> Result:
    z = a @ W.T  # (..., out)
    if b is not None:
        z = z + b
    return z, (a, W)


def linear_backward(delta: Tensor, a: Tensor, W: Tensor) -> tuple[Tensor, ...]:
    """`delta` is δ = ∂J/∂z. The activation below multiplies `da` by its f′ to get its own δ."""
    da = delta @ W  # (..., in)
    dW = torch.einsum("...o,...i->oi", delta, a)  # δ aᵀ, summed over the batch
    db = torch.einsum("...o->o", delta)
    return da, dW, db


class Linear(Layer):
    """Equal to `torch.nn.Linear`."""

    twin = nn.Linear
    operation = Operation(linear, linear_backward, kernel=F.linear)

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, engine: str = "auto"
    ) -> None:
        super().__init__(engine=engine)
        require_positive(in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        torch_default_(self.weight, self.bias)

    def forward(self, a: Tensor) -> Tensor:
        return self.operation(self.engine, a, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"
