"""Regression: values for each example, or for each of its steps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError, MeanSquaredError

from handgrad.conf.schema import OptimizerConfig
from handgrad.devices.transfer import send
from handgrad.models.layers import MSELoss
from handgrad.training.task import Score, Task


class Regression(Task):
    """For a model whose output has the targets' shape. The loss is the mean squared error.

    Each error is multiplied by its entry in `units` before it is reported, which undoes the scaling
    of the targets. If `baseline` is given, the test also scores that constant answer.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerConfig | None = None,
        engine: str = "auto",
        masked: bool = False,
        baseline: Sequence[float] | None = None,
        units: Sequence[float] = (1,),
    ) -> None:
        metrics = {"mae": MeanAbsoluteError(), "rmse": MeanSquaredError(squared=False)}
        guess = None if baseline is None else torch.tensor(baseline)
        super().__init__(model, MSELoss(engine=engine), metrics, optimizer, masked, guess)
        self.units = torch.tensor(units, dtype=torch.float64)
        # Squared errors in the user's units can be too large for float32.
        for metric in self.metrics.values():
            metric.set_dtype(torch.float64)

    def score(self, output: Tensor, y: Tensor, masked: bool) -> Score:
        self.units = send(self.units, y.device)
        return self.score_in_units(output, y, self.units, masked)

    def score_in_units(self, output: Tensor, y: Tensor, units: Tensor, masked: bool) -> Score:
        # Each value is a target of its own. Shapes that differ are left for the loss to refuse.
        if masked and output.shape == y.shape:
            loss, targets = self.mean_loss(output.flatten(), y.flatten(), masked=True)
        else:
            loss, targets = self.mean_loss(output, y, masked=False)
        answers = (output.detach() * units).flatten()
        truths = (y.detach() * units).flatten()
        return Score(loss, targets, answers, truths)
