"""Classification: one label for each example, or for each of its steps."""

import torch
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from handgrad.conf.schema import OptimizerConfig
from handgrad.models.layers import CrossEntropyLoss
from handgrad.training.task import Score, Task

CERTAIN = 100  # a score this far above the others has the probability 1, to the last digit


def as_rows(scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Give each target a row: scores become (targets, classes), and y becomes (targets,)."""
    if y.dim() > 1:
        return scores.flatten(0, -2), y.flatten()
    return scores, y


def certain_of_class_0(scores: Tensor) -> Tensor:
    """A row like those of `scores`, which gives all the probability to the first class."""
    classes = torch.arange(scores.shape[1], device=scores.device)
    return CERTAIN * (classes == 0).to(scores.dtype)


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

    def right_output(self, output: Tensor) -> Tensor:
        return certain_of_class_0(output)

    def score(self, output: Tensor, y: Tensor, masked: bool) -> Score:
        scores, y = as_rows(output, y)
        loss, targets = self.mean_loss(scores, y, masked)
        return Score(loss, targets, scores.detach().argmax(dim=1), y)
