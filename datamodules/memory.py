"""Generated tests of memory, after Hochreiter and Schmidhuber (1997)."""

from typing import Any

import torch

from handgrad.datamodules.base import DATA
from handgrad.datamodules.tensors import Examples, TensorData
from handgrad.errors import UserError, require_positive

TEST_EXAMPLES = 2000
MOST_NUMBERS = 2**29


@DATA.register("adding")
def adding(steps: int = 100, examples: int = 20_000, **options: Any) -> TensorData:
    """Each step has a value from 0 to 1 and a mark. The target is the sum of the two marked values.

    One mark is in each half. Always answering 1 gives a squared error of 1/6.
    """
    require_positive(**{"data.steps - 1": steps - 1})
    count = _count(examples, 2 * steps)
    random = torch.Generator().manual_seed(0)
    x = torch.zeros(count, steps, 2)
    x[:, :, 0] = torch.rand(count, steps, generator=random)
    for start, end in ((0, steps // 2), (steps // 2, steps)):
        marked = torch.randint(start, end, (count,), generator=random)
        x[torch.arange(count), marked, 1] = 1
    y = x.prod(dim=2).sum(dim=1, keepdim=True)
    return TensorData(*_train_and_test(x, y), **options)


@DATA.register("copy")
def copy(
    length: int = 3,
    distance: int = 20,
    symbols: int = 8,
    noise: bool = False,
    examples: int = 20_000,
    **options: Any,
) -> TensorData:
    """Show `length` marked symbols, wait `distance` blank steps, and ask for the symbols in turn.

    Each step has a one-hot symbol, a mark, and a flag that asks for an answer. With `noise`,
    unmarked symbols take the place of the blanks. Only the answers are scored.
    """
    require_positive(
        **{
            "data.length": length,
            "data.symbols - 1": symbols - 1,
            "data.distance + 1": distance + 1,
        }
    )
    steps = 2 * length + distance
    count = _count(examples, steps * (symbols + 2))
    random = torch.Generator().manual_seed(0)
    steps_with_symbols = length + distance if noise else length
    shown = torch.randint(symbols, (count, steps_with_symbols), generator=random)
    x = torch.zeros(count, steps, symbols + 2, dtype=torch.uint8)
    x[:, :steps_with_symbols].scatter_(2, shown[:, :, None], 1)
    x[:, :length, -2] = 1  # the mark
    x[:, -length:, -1] = 1  # the flag that asks
    y = torch.full((count, steps), -1)  # a target of −1 is not scored
    y[:, -length:] = shown[:, :length]
    return TensorData(*_train_and_test(x, y), [str(symbol) for symbol in range(symbols)], **options)


def _count(examples: int, numbers_each: int) -> int:
    """The number of examples to make, with the test set. Refuses a data set that is too large."""
    require_positive(**{"data.examples": examples})
    if (total := (examples + TEST_EXAMPLES) * numbers_each) > MOST_NUMBERS:
        raise UserError(
            f"that is {total:,} numbers, over {MOST_NUMBERS:,}: lower data.examples, or "
            "shorten the sequences"
        )
    return examples + TEST_EXAMPLES


def _train_and_test(x: torch.Tensor, y: torch.Tensor) -> tuple[Examples, Examples]:
    train = Examples(x[TEST_EXAMPLES:], y[TEST_EXAMPLES:])
    test = Examples(x[:TEST_EXAMPLES], y[:TEST_EXAMPLES])
    return train, test
