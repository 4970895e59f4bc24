"""The text that a language model writes while it trains, for TensorBoard."""

from itertools import islice
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from handgrad.gradients.board import as_code
from handgrad.inputs.text.preparation import TextPreparation
from handgrad.inputs.text.vocabulary import UNKNOWN
from handgrad.models.sampling import draw_tokens

SAMPLE_TOKENS = 300
TEMPERATURE = 0.8


class Samples(Callback):
    """Logs a sample after each epoch. The seed is always the same, so only the model differs."""

    def __init__(self, text: TextPreparation) -> None:
        self.text = text

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        model: Any = task.model
        start = torch.tensor([self.text.opening], device=task.device)
        model.eval()
        drawn = draw_tokens(model, start, self.text.steps, TEMPERATURE, seed=0, never=UNKNOWN)
        sample = self.text.vocabulary.decode(islice(drawn, SAMPLE_TOKENS))
        model.train()
        logger: Any = trainer.logger
        logger.experiment.add_text("sample", as_code(sample), trainer.global_step - 1)
