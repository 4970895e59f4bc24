"""Batches cut from whole tensors, which is many times faster than fetching example by example."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from handgrad.datamodules.augmentation import Distortion
from handgrad.inputs.splits import Batch, Split, masked

Seed = tuple[int, ...] | None
"""The seed of a batch's distortions. Only a training pass has one."""


@dataclass
class Batches:
    """One split, served batch by batch.

    `size` counts the examples of all `ranks` processes together. For a training pass, `epoch()`
    returns the seed of the order and of the distortions; nothing else is random. `done()` returns
    the number of batches to skip, which is above zero when a run resumes within an epoch.
    """

    split: Split
    size: int
    epoch: Callable[[], tuple[int, int]] | None = None
    done: Callable[[], int] = lambda: 0
    distortion: Distortion | None = None
    workers: int = 0
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        count = len(self.split.order(self.size, None))
        self._edges = [*range(0, count, self.size), count]
        # Batch norm cannot train on one example, so a lone last example joins the batch before it.
        if self.size > 1 and count > self.size and count % self.size == 1:
            del self._edges[-2]

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __iter__(self) -> Iterator[Batch]:
        """This is a generator, so that it calls `epoch` and `done` as late as it can.

        Lightning starts a pass before it has restored a resumed run's place in the epoch.
        """
        requests = self._requests()
        maker: Any = _BatchMaker(self.split, self.distortion, self.rank, self.ranks)
        if not self.workers:
            for request in requests:
                yield maker[request]
            return
        # Without a generator of its own, a DataLoader would draw from the one that dropout uses.
        yield from DataLoader(
            maker,
            batch_size=None,
            sampler=((rows.numpy(), seed) for rows, seed in requests),
            num_workers=self.workers,
            generator=torch.Generator(),
            worker_init_fn=_leave_the_group,
        )

    def _requests(self) -> Iterator[tuple[Tensor, Seed]]:
        """The rows and the seed of each batch that this pass still has to serve."""
        spans = pairwise(self._edges[self.done() :])
        if self.epoch is None:
            order = self.split.order(self.size, None)
            return ((order[start:end], None) for start, end in spans)
        seed = self.epoch()
        order = self.split.order(self.size, np.random.default_rng(seed))
        return ((order[start:end], (*seed, start + 1)) for start, end in spans)


@dataclass
class _BatchMaker:
    """Makes this process's share of a batch. It can be indexed, as a DataLoader requires."""

    split: Split
    distortion: Distortion | None
    rank: int
    ranks: int

    def __getitem__(self, request: tuple[Tensor | np.ndarray, Seed]) -> Batch:
        rows, seed = torch.as_tensor(request[0]), request[1]
        mine: slice | Tensor
        if self.ranks == 1:
            mine = slice(None)
            x, *others, y = self.split.take(rows)
        else:
            # Every process takes at least two examples. If the batch is too short for that, some
            # are repeated, and the targets of the repeats are masked so that they do not count.
            count = max(len(rows), 2 * self.ranks)
            places = torch.arange(self.rank, count, self.ranks)
            mine = places % len(rows)
            x, *others, y = self.split.take(rows[mine])
            y = masked(y, places >= len(rows))
        if self.distortion and seed:
            matrices = self.distortion.draw(len(rows), x, np.random.default_rng(seed))
            x = self.distortion.apply(x, matrices[mine])
        return x, *others, y


def _leave_the_group(worker: int) -> None:
    """A signal to the whole process group must not end a worker before the run has saved."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
