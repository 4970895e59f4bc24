"""Dropout: silence each unit with probability p while training."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from handgrad.errors import UserError
from handgrad.models.layers.operation import Layer, Operation, Result


def dropout(a: Tensor, p: float) -> Result:
    keep = torch.empty_like(a).bernoulli_(1 - p)  # 1 with probability 1 − p, else 0
    mask = keep / (1 - p) if p < 1 else keep  # so the mean stays what it is at test time
    y = mask * a
    return y, (mask,)


def dropout_backward(dy: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    da = mask * dy
    return (da,)


DROPOUT = Operation(dropout, dropout_backward, kernel=F.dropout)


class Dropout(Layer):
    """Equal to `torch.nn.Dropout`; on a CPU, the same seed drops the same units."""

    twin = nn.Dropout
    operation = DROPOUT

    def __init__(self, p: float = 0.5, *, engine: str = "auto") -> None:
        super().__init__(engine=engine)
        if not 0 <= p <= 1:
            raise UserError(f"dropout is a probability, from 0 to 1, got {p}")
        self.p = p

    def forward(self, a: Tensor) -> Tensor:
        return self.operation(self.engine, a, self.p) if self.training and self.p > 0 else a

    def extra_repr(self) -> str:
        return f"p={self.p}"
