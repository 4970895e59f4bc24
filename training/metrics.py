"""The mean loss over all targets, whatever the sizes of the batches and however they are shared."""

import torch
from torch import Tensor
from torchmetrics import Metric


class MeanLoss(Metric):
    """torchmetrics' `MeanMetric` either drops NaN, which hides divergence, or drops the weights."""

    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float64), "sum")
        self.add_state("count", torch.zeros((), dtype=torch.long), "sum")

    def update(self, losses: Tensor, counts: Tensor) -> None:
        """Each loss is a mean over its count of targets."""
        self.total += (losses.to(self.total.dtype) * counts).sum()
        self.count += counts.sum()

    def compute(self) -> Tensor:
        return self.total / self.count


class Perplexity(MeanLoss):
    """e to the mean loss. torchmetrics' own would take the softmax a second time."""

    def compute(self) -> Tensor:
        return super().compute().exp()
