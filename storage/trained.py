"""A trained model with its preparation, from a run folder alone."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from handgrad.devices.choice import choose_device
from handgrad.devices.precision import has_float64, without_tf32
from handgrad.errors import UserError
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.preparation import Columns, Preparation
from handgrad.inputs.splits import Split
from handgrad.inputs.text.preparation import TextPreparation
from handgrad.inputs.text.vocabulary import UNKNOWN, tokenise
from handgrad.models import Recurrent, RecurrentLayer
from handgrad.models.sampling import draw_tokens
from handgrad.storage.checkpoint import read_checkpoint

if TYPE_CHECKING:
    import pandas as pd

MOST_SAMPLED = 10**6
# An input with fewer numbers than this is finished before Numba would even have loaded.
LEAST_COMPILED = 10**5


@contextmanager
def _python_loop(model: nn.Module) -> Iterator[None]:
    """Within the block, recurrent layers with engine "auto" run without being compiled."""
    recurrent = [m for m in model.modules() if isinstance(m, RecurrentLayer | Recurrent)]
    layers = [layer for layer in recurrent if layer.engine == "auto"]
    try:
        for layer in layers:
            layer.engine = "autograd"
        yield
    finally:
        for layer in layers:
            layer.engine = "auto"


def output_of(model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    """The model's output on the CPU, whatever the model's own device and precision."""
    weight = next(model.parameters())
    moved = [x.to(weight) if x.is_floating_point() else x.to(weight.device) for x in inputs]
    with without_tf32(weight.device):
        return model(*moved).cpu()


def load(run: str | Path, trust: str | Sequence[str] = (), device: str = "cpu") -> "Trained":
    """The best checkpoint of a run folder, or a .ckpt file.

    A model class from outside handgrad loads only if `trust` names its module or its file.
    The model is put on `device`, which is "cpu", "gpu", "mps" or "auto".
    """
    chosen = choose_device(device)
    checkpoint = read_checkpoint(run)
    model = checkpoint.model([trust] if isinstance(trust, str) else trust)
    if not has_float64(chosen):
        model.float()
    return Trained(model.to(chosen), checkpoint.preparation, checkpoint.config)


@dataclass
class Trained:
    model: nn.Module
    preparation: Preparation
    config: dict[str, Any]
    notes: list[str] = field(default_factory=list)  # about the latest input

    def read(self, source: Any, labelled: bool, **format_keys: str) -> Split:
        """A file is read as the training data was, unless it or `format_keys` shows otherwise."""
        keys: dict[str, Any] = {
            "encoding": self.config["data"].get("encoding", "utf-8"),
            **format_keys,
        }
        self.notes = []
        return self.preparation.read(source, FileFormat(**keys), labelled, self.notes)

    def prepare(self, source: Any, **format_keys: str) -> tuple[Tensor, ...]:
        """The arguments for `model`, or for its export, as one batch on the CPU."""
        split = self._unlabelled(source, format_keys)
        return split.take(split.rows)[:-1]

    def predict(self, source: Any, **format_keys: str) -> "pd.DataFrame":
        """Labels with their probabilities, or values in their units. Notes become warnings."""
        import pandas as pd

        answers = pd.concat(
            map(pd.DataFrame, self.predictions(source, **format_keys)), ignore_index=True
        )
        for note in self.notes:
            warnings.warn(note, stacklevel=2)
        if isinstance(source, pd.DataFrame) and "line" in answers and len(answers) == len(source):
            return answers.drop(columns="line").set_index(source.index)
        return answers

    @torch.no_grad()
    def predictions(self, source: Any, **format_keys: str) -> Iterator[Columns]:
        """The answers of `predict`, one batch at a time."""
        split = self._unlabelled(source, format_keys)
        data_shape = self.preparation.data_shape
        is_small = len(split) * data_shape.input_size < LEAST_COMPILED
        for rows in split.rows.split(self._batch_size()):
            *inputs, _ = split.take(rows)
            with _python_loop(self.model) if is_small else nullcontext():
                output = output_of(self.model, inputs)
            lengths = inputs[1] if data_shape.padded else None
            yield self.preparation.answers(split, rows, output, lengths)

    def _batch_size(self) -> int:
        """Small examples go in larger batches than in training, of about 2¹⁶ numbers each."""
        data_shape = self.preparation.data_shape
        in_training = self.config["data"].get("batch_size", 1)
        size = max(in_training, min(4096, 2**16 // data_shape.input_size))
        # Each token grows into a whole vector inside the model, so texts go in smaller batches.
        return min(size, 256) if data_shape.vocabulary else size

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
        self.notes = []
        tokens = [text.opening]
        if prompt:
            given = tokenise(prompt, text.vocabulary.level)
            tokens += text.vocabulary.encode(given, "the prompt", self.notes).tolist()
        start = torch.tensor(tokens, device=next(self.model.parameters()).device)
        drawn = draw_tokens(self.model, start, text.steps, temperature, seed, never=UNKNOWN)
        # Each call runs a single time step, so a compiled loop would gain nothing.
        with _python_loop(self.model), without_tf32(start.device):
            return text.vocabulary.decode(islice(drawn, length), after=prompt)

    def _unlabelled(self, source: Any, format_keys: dict[str, str]) -> Split:
        if isinstance(self.preparation, TextPreparation):
            raise UserError("this run is a language model: use sample, or evaluate to score a text")
        return self.read(source, labelled=False, **format_keys)
