"""Text for a language model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from handgrad.errors import UserError
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.files import read_text
from handgrad.inputs.preparation import Preparation
from handgrad.inputs.splits import Split, Stream
from handgrad.inputs.text.vocabulary import Vocabulary, count_tokens, tokenise
from handgrad.models.data_shape import DataShape


@dataclass
class TextPreparation(Preparation, kind="text"):
    vocabulary: Vocabulary
    steps: int  # how far the gradient goes back
    opening: int  # the token that a sample without a prompt goes on from
    counts: list[int] = field(default_factory=list)  # of each token in training

    @property
    def data_shape(self) -> DataShape:
        size = self.vocabulary.size
        return DataShape((self.steps,), size, vocabulary=size, every_step=True, causal=True)

    @property
    def task(self) -> str:
        return "language modelling"

    def baselines(self, split: Split) -> dict[str, float]:
        """Guessing each token by how common it was in training, whatever came before it."""
        assert isinstance(split, Stream)
        if not self.counts:
            return {}
        counts = np.array(self.counts) + 1  # so that no token is impossible
        scored = count_tokens(split.tokens.numpy()[1:], self.vocabulary.size)
        loss = -(scored * np.log(counts / counts.sum())).sum() / scored.sum()
        return {"baseline_perplexity": float(np.exp(loss))}

    def stream(self, tokens: np.ndarray, circular: bool = False) -> Stream:
        none = torch.zeros(0, dtype=torch.long)
        return Stream(
            rows=none, tokens=torch.from_numpy(tokens), steps=self.steps, circular=circular
        )

    def read(self, source: Any, asked: FileFormat, labelled: bool, notes: list[str]) -> Stream:
        text = tokenise(read_text(source, asked.encoding), self.vocabulary.level)
        if len(text.codes) < 2:
            raise UserError(f"{source} has one token, so there is nothing to predict")
        return self.stream(self.vocabulary.encode(text, str(source), notes))
