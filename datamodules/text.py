"""The user's own text, for a language model. The end of the text is the test set."""

from typing import Any

import numpy as np

from handgrad.datamodules.base import DATA, Data
from handgrad.datamodules.splitting import in_time
from handgrad.errors import UserError
from handgrad.inputs.files import read_text
from handgrad.inputs.splits import Split
from handgrad.inputs.text.preparation import TextPreparation
from handgrad.inputs.text.vocabulary import Vocabulary, count_tokens, tokenise

FEWEST_TOKENS = 200
MOST_STEPS = 100_000


@DATA.register("text")
def load(
    path: str,
    encoding: str = "utf-8",
    level: str = "characters",
    vocabulary: int = 10_000,
    steps: int = 64,
    test_fraction: float = 0.1,
    val_fraction: float = 0.05,
    **options: Any,
) -> Data:
    if not 1 <= steps <= MOST_STEPS:
        raise UserError(f"data.steps must be from 1 to {MOST_STEPS:,}, got {steps}")
    text = tokenise(read_text(path, encoding), level)
    count = len(text.codes)
    train_size, test_start = in_time(count, test_fraction, val_fraction)
    val_size, test_size = test_start - train_size, count - test_start
    if count < FEWEST_TOKENS or min(train_size, val_size, test_size) < 2:
        raise UserError(
            f"{path} has {count} {level}: training needs {FEWEST_TOKENS}, and 2 in each split"
        )
    # Validation comes from the middle, so that training reaches right up to the test.
    held = slice(train_size // 2, train_size // 2 + val_size)
    counts = count_tokens(np.delete(text.codes[:test_start], held), len(text.names))
    known = Vocabulary.fit(level, text.names, counts, vocabulary)
    if len(known.tokens) < 2:
        raise UserError(f"{path} has fewer than two different {level} to learn from")
    notes = [f"{count:,} {level}, with a vocabulary of {len(known.tokens):,}"]
    tokens = known.encode(text, "the text", notes)
    opening = known.tokens.index("\n") + 1 if "\n" in known.tokens else 1
    training = np.delete(tokens[:test_start], held)
    preparation = TextPreparation(
        known, steps, opening, count_tokens(training, known.size).tolist()
    )
    # A stream's first token is read but never predicted, so the held-out ones start a token early.
    splits: dict[str, Split] = {
        "train": preparation.stream(training, circular=True),
        "val": preparation.stream(tokens[held.start - 1 : held.stop]),
        "test": preparation.stream(tokens[test_start - 1 :]),
    }
    return Data(splits, preparation, notes, **options)
