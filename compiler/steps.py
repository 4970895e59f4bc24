"""How a batch of sequences is laid out: as rows, step after step, as in a PackedSequence.

Step t has `batch_sizes[t]` rows, one for each sequence that is still running. Longer sequences
come first, so the sizes never grow. A batch of equal lengths is the case of equal sizes.
"""

from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from handgrad.devices.transfer import send


class Steps:
    def __init__(self, batch_sizes: np.ndarray, order: Tensor | None = None) -> None:
        self.batch_sizes = batch_sizes
        self.order = order  # where each of the caller's sequences went, if they were sorted
        self.count, self.batch = len(batch_sizes), int(batch_sizes[0])
        self.equal = int(batch_sizes[-1]) == self.batch

    @cached_property
    def starts(self) -> np.ndarray:
        """Each step's first row, and last of all the number of rows."""
        starts = np.zeros(self.count + 1, np.int64)
        np.cumsum(self.batch_sizes, out=starts[1:])
        return starts

    @cached_property
    def rows(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def starts_address(self) -> int:
        return self.starts.ctypes.data

    @cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's step and sequence."""
        t = np.repeat(np.arange(self.count), self.batch_sizes)
        return t, np.arange(len(t)) - self.starts[t]

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.bincount(self.places[1], minlength=self.batch)

    def after(self, t: int) -> "Steps":
        """The steps from t on."""
        if self.equal:
            return equal_steps(self.count - t, self.batch)
        return Steps(self.batch_sizes[t:]) if t else self

    def split(self, rows: Tensor) -> tuple[Tensor, ...]:
        """One (running sequences, features) piece for each step."""
        return rows.split(self.batch_sizes.tolist())

    def reverse(self, rows: Tensor) -> Tensor:
        """Turn each sequence round within its own length."""
        if self.equal:
            return rows.unflatten(0, (self.count, self.batch)).flip(0).flatten(0, 1)
        t, b = self.places
        return _take(rows, self.starts[self.lengths[b] - 1 - t] + b)

    def previous(self, rows: Tensor, initial: Tensor) -> Tensor:
        """For each row, the same sequence's row one step earlier, or `initial` at step 0."""
        if self.equal:
            return torch.cat([initial, rows[: len(rows) - self.batch]])
        t, b = self.places
        earlier = np.where(t == 0, b, self.batch + self.starts[t - 1] + b)
        return _take(torch.cat([initial, rows]), earlier)

    def last(self, rows: Tensor) -> Tensor:
        """A copy of each sequence's last row."""
        if self.equal:
            return rows[len(rows) - self.batch :].clone()
        return _take(rows, self.starts[self.lengths - 1] + np.arange(self.batch))

    def pad(self, rows: Tensor) -> Tensor:
        """(time, batch, features) in the caller's order, with zeros after each sequence's end."""
        padded = rows.new_zeros(self.count, self.batch, *rows.shape[1:])
        padded[self.places] = rows
        return padded if self.order is None else padded.index_select(1, self.order)


@lru_cache(maxsize=16)
def equal_steps(count: int, batch: int) -> Steps:
    if count == 0:
        raise RuntimeError("expected at least 1 time step, got 0")
    return Steps(np.full(count, batch))


def _take(rows: Tensor, index: np.ndarray) -> Tensor:
    return rows.index_select(0, send(torch.from_numpy(index), rows.device))
