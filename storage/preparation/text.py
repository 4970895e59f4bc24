"""Text for a language model."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from handgrad.errors import UserError
from handgrad.models.form import Form
from handgrad.readers.files import Spelling, read_text
from handgrad.storage.parts import Stream
from handgrad.storage.preparation.base import Preparation
from handgrad.storage.preparation.vocabulary import Vocabulary, tokenise


@dataclass
class TextPreparation(Preparation, kind="text"):
    vocabulary: Vocabulary
    steps: int  # how far the gradient goes back
    opening: int  # the token that a sample without a prompt goes on from

    @property
    def form(self) -> Form:
        size = self.vocabulary.size
        return Form((self.steps,), size, vocabulary=size, every_step=True, causal=True)

    @property
    def task(self) -> str:
        return "language modelling"

    def stream(self, tokens: np.ndarray, circular: bool = False) -> Stream:
        none = torch.zeros(0, dtype=torch.long)
        return Stream(
            rows=none, tokens=torch.from_numpy(tokens), steps=self.steps, circular=circular
        )

    def read(self, source: Any, spelling: Spelling, labelled: bool, notes: list[str]) -> Stream:
        text = tokenise(read_text(source, spelling.encoding), self.vocabulary.level)
        if len(text.codes) < 2:
            raise UserError(f"{source} has one token, so there is nothing to predict")
        return self.stream(self.vocabulary.encode(text, str(source), notes))
