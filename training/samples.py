"""The text that a language model writes while it trains, for TensorBoard."""

from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from lightning import Callback, LightningModule, Trainer

from handgrad.gradients.board import as_code
from handgrad.inputs.text.preparation import TextPreparation
from handgrad.inputs.text.vocabulary import UNKNOWN
from handgrad.models.sampling import draw_tokens

if TYPE_CHECKING:
    pass

SAMPLED = 300


class Samples(Callback):
    """After each epoch, from the same seed."""

    def __init__(self, text: TextPreparation) -> None:
        self.text = text

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if trainer.is_global_zero:
            model: Any = task.model
            start = torch.tensor([self.text.opening], device=task.device)
            drawn = draw_tokens(model.eval(), start, self.text.steps, 0.8, seed=0, never=UNKNOWN)
            sample = self.text.vocabulary.decode(islice(drawn, SAMPLED))
            model.train()
            trainer.logger.experiment.add_text("sample", as_code(sample), trainer.global_step - 1)  # type: ignore[union-attr]
