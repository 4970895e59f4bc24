"""Examples, kept compactly. Scaling, one-hot codes, padding and windows are made batch by batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil, nan
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from handgrad.devices.transfer import send

Batch = tuple[Tensor, ...]
"""The model's inputs, and last the targets. A target of −1 (a class) or NaN does not count.

The second input of padded sequences is their lengths, which are always on the CPU.
"""

# These decide the shapes of a batch. They stay on the CPU, where reading them takes no waiting.
SHAPING = ("rows", "lengths", "starts")


def masked(y: Tensor, ignored: Tensor) -> Tensor:
    """`ignored` covers y's first dimensions."""
    ignored = send(ignored, y.device).view(*ignored.shape, *[1] * (y.dim() - ignored.dim()))
    return y.masked_fill(ignored, nan if y.is_floating_point() else -1)


@dataclass(kw_only=True, eq=False)
class Split:
    """Some of a data set's examples. Its splits share their tensors, and differ in `rows`."""

    rows: Tensor
    key: str = "index"  # how the user finds an example again: by its index, line or file
    keys: Sequence[Any] | np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Tensor) -> Batch:
        """`rows` are on the CPU. The batch is made on the device that holds the `contents`."""
        raise NotImplementedError

    def order(self, batch_size: int, random: np.random.Generator | None) -> Tensor:
        """The rows of one pass. Only training passes are random."""
        return self.rows if random is None else self.rows[random.permutation(len(self.rows))]

    def evaluation_batch(self, batch_size: int) -> int:
        return 4 * batch_size  # there are no gradients to hold

    def only(self, rows: np.ndarray) -> Self:
        return replace(self, rows=torch.from_numpy(rows))

    def keys_of(self, rows: Tensor) -> list[Any]:
        return rows.tolist() if self.keys is None else [self.keys[row] for row in rows.tolist()]

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if torch.is_tensor(value)}

    def contents(self) -> dict[str, Tensor]:
        """The tensors that may be moved to a GPU."""
        return {name: value for name, value in self.tensors().items() if name not in SHAPING}

    def examples(self) -> list[Tensor]:
        """The tensors that say which examples these are."""
        return list(self.tensors().values())


@dataclass(kw_only=True, eq=False)
class Dense(Split):
    """Vectors, sequences or images, as they were read."""

    x: Tensor
    y: Tensor
    scale: Callable[[Tensor], Tensor]
    lengths: Tensor | None = None

    def take(self, rows: Tensor) -> Batch:
        index = send(rows, self.x.device)
        x, y = self.scale(self.x.index_select(0, index)), self.y.index_select(0, index)
        if self.lengths is None:
            return x, y
        lengths = self.lengths[rows]
        padding = torch.arange(x.shape[1], device=x.device) >= send(lengths, x.device)[:, None]
        return x.masked_fill(padding[:, :, None], 0), lengths, y


@dataclass(kw_only=True, eq=False)
class Records(Split):
    """Rows of a table. With `tokens`, row r has the sentence from starts[r] to starts[r + 1]."""

    numbers: Tensor  # (rows, columns), scaled
    codes: Tensor  # (rows, columns): each category's place among `slots`, or `slots` for none
    slots: int
    y: Tensor
    tokens: Tensor | None = None
    starts: Tensor | None = None
    image: tuple[int, ...] = ()  # a row's shape, if its numbers are pixels

    def take(self, rows: Tensor) -> Batch:
        device = self.numbers.device
        index = send(rows, device)
        features, y = self.numbers.index_select(0, index), self.y.index_select(0, index)
        if self.slots:
            one_hot = features.new_zeros(len(rows), self.slots + 1)
            one_hot.scatter_(1, self.codes[index].long(), 1)
            features = torch.cat([features, one_hot[:, :-1]], dim=1)
        if self.tokens is None or self.starts is None:
            return features.view(-1, *self.image) if self.image else features, y
        first, end = self.starts[rows], self.starts[rows + 1]
        lengths = end - first
        first, end = send(first, device), send(end, device)
        places = first[:, None] + torch.arange(int(lengths.max()), device=device)
        x = self.tokens[places.minimum(end[:, None] - 1)].long() * (places < end[:, None])
        return (x, lengths, features, y) if features.shape[1] else (x, lengths, y)


@dataclass(kw_only=True, eq=False)
class Windows(Split):
    """Row t is the `window` steps before t, and the target's next `horizon` values.

    The target, which is column 0, is given and forecast as its change from its last known value.
    So a level that training never saw is no obstacle, and an answer of zero repeats that value.
    """

    values: Tensor  # (time, columns), float64: the target as it is, and the others scaled
    truth: Tensor  # (time + horizon,): the target, with NaN where it is unknown
    usual_changes: Tensor  # (time, 2): the sizes of those two changes in that row's series
    edges: np.ndarray  # where each series starts, and last of all where they end
    window: int
    horizon: int

    def take(self, rows: Tensor) -> Batch:
        """y holds each scaled change, and beside it the unit that it is scaled by."""
        rows = send(rows, self.values.device)
        times = rows[:, None] + torch.arange(-self.window, self.horizon, device=rows.device)
        x, last = self.values[times[:, : self.window]], self.values[rows - 1, :1]
        past_change, future_change = self.usual_changes[rows - 1].chunk(2, dim=1)
        x[:, :, 0] = (x[:, :, 0] - last) / past_change
        y = (self.truth[times[:, self.window :]] - last) / future_change
        return x.float(), torch.stack([y, future_change.expand_as(y)], dim=2)

    def examples(self) -> list[Tensor]:
        return [self.rows, self.values, self.truth]

    def first_rows(self) -> np.ndarray:
        """For each of `rows`, where its series starts."""
        return self.edges[np.searchsorted(self.edges, self.rows.numpy()) - 1]


@dataclass(kw_only=True, eq=False)
class Stream(Split):
    """One long text, read from several places at once. A row is a place in it.

    Each batch's sequences go on from those of the batch before, so a model can keep its state.
    """

    tokens: Tensor
    steps: int
    circular: bool = False  # in training the end leads to the start; otherwise it is padded

    def __len__(self) -> int:
        return len(self.tokens) - 1

    def evaluation_batch(self, batch_size: int) -> int:
        """The score must not depend on the batch size, nor suffer from many fresh starts."""
        return max(1, min(64, len(self) // 2000))

    def order(self, batch_size: int, random: np.random.Generator | None) -> Tensor:
        batches = ceil(len(self) / (batch_size * self.steps))
        starts = torch.arange(batch_size * batches) * self.steps
        first = 0 if random is None else int(random.integers(len(self)))
        return first + starts.view(batch_size, batches).T.flatten()

    def take(self, rows: Tensor) -> Batch:
        rows = send(rows, self.tokens.device)
        places = rows[:, None] + torch.arange(self.steps + 1, device=rows.device)
        text = self.tokens[places % len(self.tokens)].long()
        x, y = text[:, :-1], text[:, 1:]
        return x, y if self.circular else masked(y, places[:, 1:] > len(self))
