"""Forecasting: regression on windows of series, each of which has its own scale."""

from torch import Tensor, nn

from handgrad.conf.schema import OptimizerConfig
from handgrad.training.regression import Regression
from handgrad.training.task import Score


class Forecasting(Regression):
    """y is (batch, horizon, 2): each scaled change, and the unit that it is scaled by."""

    def __init__(self, model: nn.Module, optimizer: OptimizerConfig, engine: str) -> None:
        super().__init__(model, optimizer, engine, masked=True, baseline=[0.0])

    def score(self, output: Tensor, y: Tensor, masked: bool) -> Score:
        changes, units = y.unbind(dim=2)
        return self.score_in_units(output, changes.float(), units, masked)
