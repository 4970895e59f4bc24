"""A trained model with its preparation, from a run folder alone."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from handgrad.errors import UserError
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.preparation import Columns, Preparation
from handgrad.inputs.splits import Split
from handgrad.inputs.text.preparation import TextPreparation
from handgrad.inputs.text.vocabulary import UNKNOWN, tokenise
from handgrad.models import RecurrentLayer
from handgrad.models.sampling import draw_tokens
from handgrad.storage.checkpoint import read_checkpoint

if TYPE_CHECKING:
    import pandas as pd

MOST_SAMPLED = 10**6
LEAST_COMPILED = 10**5  # input numbers; fewer are done before Numba would have loaded


@contextmanager
def _plain_loop(model: nn.Module, wanted: bool) -> Iterator[None]:
    layers = [
        m
        for m in model.modules()
        if wanted and isinstance(m, RecurrentLayer) and m.engine == "auto"
    ]
    try:
        for layer in layers:
            layer.engine = "autograd"
        yield
    finally:
        for layer in layers:
            layer.engine = "auto"


def output_of(model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    """On the CPU, wherever the model is and whatever its precision."""
    weight = next(model.parameters())
    return model(*(x.to(weight if x.is_floating_point() else weight.device) for x in inputs)).cpu()


def load(run: str | Path, trust: str | Sequence[str] = ()) -> "Trained":
    """The best checkpoint of a run folder, or a .ckpt file.

    A model class from outside handgrad loads only if `trust` names its module or its file.
    """
    checkpoint = read_checkpoint(run)
    model = checkpoint.model([trust] if isinstance(trust, str) else trust)
    return Trained(model, checkpoint.preparation, checkpoint.config)


@dataclass
class Trained:
    model: nn.Module
    preparation: Preparation
    config: dict[str, Any]
    notes: list[str] = field(default_factory=list)  # about the latest input

    def read(self, source: Any, labelled: bool, **spelling: str) -> Split:
        """A file is read as the training data was, unless it or `spelling` shows otherwise."""
        keys: dict[str, Any] = {
            "encoding": self.config["data"].get("encoding", "utf-8"),
            **spelling,
        }
        self.notes = []
        return self.preparation.read(source, FileFormat(**keys), labelled, self.notes)

    def prepare(self, source: Any, **spelling: str) -> tuple[Tensor, ...]:
        """The arguments for `model`, or for its export, as one batch."""
        split = self._unlabelled(source, spelling)
        return split.take(split.rows)[:-1]

    def predict(self, source: Any, **spelling: str) -> "pd.DataFrame":
        """Labels with their probabilities, or values in their units. Notes become warnings."""
        import pandas as pd

        answers = pd.concat(
            map(pd.DataFrame, self.predictions(source, **spelling)), ignore_index=True
        )
        for note in self.notes:
            warnings.warn(note, stacklevel=2)
        if isinstance(source, pd.DataFrame) and "line" in answers and len(answers) == len(source):
            return answers.drop(columns="line").set_index(source.index)
        return answers

    @torch.no_grad()
    def predictions(self, source: Any, **spelling: str) -> Iterator[Columns]:
        """The same, a batch at a time."""
        split, data_shape = self._unlabelled(source, spelling), self.preparation.data_shape
        size = max(
            self.config["data"].get("batch_size", 1), min(4096, 2**16 // data_shape.input_size)
        )
        for rows in split.rows.split(min(size, 256) if data_shape.vocabulary else size):
            *inputs, _ = split.take(rows)
            with _plain_loop(self.model, len(split) * data_shape.input_size < LEAST_COMPILED):
                output = output_of(self.model, inputs)
            yield self.preparation.answers(
                split, rows, output, inputs[1] if data_shape.padded else None
            )

    def sample(
        self, prompt: str = "", length: int = 500, temperature: float = 0.8, seed: int = 0
    ) -> str:
        """The prompt, and `length` more tokens."""
        text = self.preparation
        if not isinstance(text, TextPreparation):
            raise UserError(f"this run's task is {text.task}, not language modelling: use predict")
        if not (0 <= temperature < inf and 0 <= length <= MOST_SAMPLED and 0 <= seed < 2**32):
            raise UserError(
                f"temperature and seed cannot be negative, and length is 0 to {MOST_SAMPLED:,}"
            )
        self.notes, tokens = [], [text.opening]
        if prompt:
            given = tokenise(prompt, text.vocabulary.level)
            tokens += text.vocabulary.encode(given, "the prompt", self.notes).tolist()
        start = torch.tensor(tokens, device=next(self.model.parameters()).device)
        drawn = draw_tokens(self.model, start, text.steps, temperature, seed, never=UNKNOWN)
        with _plain_loop(self.model, True):  # a step a call leaves nothing to compile
            return text.vocabulary.decode(islice(drawn, length), after=prompt)

    def _unlabelled(self, source: Any, spelling: dict[str, str]) -> Split:
        if isinstance(self.preparation, TextPreparation):
            raise UserError("this run is a language model: use sample, or evaluate to score a text")
        return self.read(source, labelled=False, **spelling)
