"""Classification: one label for each example, or for each of its steps."""

import torch
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from handgrad.conf.schema import OptimizerConfig
from handgrad.models.layers import CrossEntropyLoss
from handgrad.training.task import Score, Task


def labelled_rows(scores: Tensor, y: Tensor, masked: bool) -> tuple[Tensor, Tensor]:
    """Give each target a row: scores become (targets, classes), and y becomes (targets,).

    With `masked`, the targets that have no label, marked −1, are left out.
    """
    if y.dim() > 1:
        scores, y = scores.flatten(0, -2), y.flatten()
    if masked:
        known = y >= 0
        if not known.all():
            scores, y = scores[known], y[known]
    return scores, y


class Classification(Task):
    """For a model that scores each of `output_size` classes.

    `engine` is the engine of the loss. If `baseline` is a class, the test also reports the
    accuracy of always guessing that class.
    """

    higher_is_better = True

    def __init__(
        self,
        model: nn.Module,
        output_size: int,
        optimizer: OptimizerConfig | None = None,
        engine: str = "auto",
        masked: bool = False,
        baseline: int | None = None,
    ) -> None:
        metrics = {"acc": MulticlassAccuracy(output_size, average="micro", validate_args=False)}
        guess = None if baseline is None else (torch.arange(output_size) == baseline).float()
        super().__init__(model, CrossEntropyLoss(engine=engine), metrics, optimizer, masked, guess)

    def score(self, output: Tensor, y: Tensor, masked: bool) -> Score:
        scores, y = labelled_rows(output, y, masked)
        return Score(self.mean_loss(scores, y), len(y), scores.detach().argmax(dim=1), y)
