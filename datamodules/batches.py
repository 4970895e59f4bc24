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


@dataclass
class Batches:
    """`epoch()` seeds a training pass: its order, and its distortions. Nothing else is random.

    `size` counts the examples of all `ranks` processes together.
    """

    split: Split
    size: int
    epoch: Callable[[], tuple[int, int]] | None = None
    done: Callable[[], int] = lambda: 0  # the batches that a resumed epoch has behind it
    distortion: Distortion | None = None
    workers: int = 0
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        count = len(self.split.order(self.size, None))
        self._edges = [*range(0, count, self.size), count]
        if self.size > 1 and count > self.size and count % self.size == 1:
            del self._edges[-2]  # batch norm cannot train on one example: it joins the batch before

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __iter__(self) -> Iterator[Batch]:
        """A generator, since Lightning starts a pass before it has restored its place."""
        seed = self.epoch() if self.epoch else None
        order = self.split.order(self.size, np.random.default_rng(seed) if seed else None)
        jobs = (
            (order[start:end], seed and (*seed, start + 1))
            for start, end in pairwise(self._edges[self.done() :])
        )
        maker: Any = _Maker(self.split, self.distortion, self.rank, self.ranks)
        if not self.workers:
            yield from map(maker.__getitem__, jobs)
            return
        own = torch.Generator()  # a DataLoader would draw from the generator that dropout uses
        plain = ((rows.numpy(), key) for rows, key in jobs)
        yield from DataLoader(
            maker,
            None,
            sampler=plain,
            num_workers=self.workers,
            generator=own,
            worker_init_fn=_leave_the_group,
        )


@dataclass
class _Maker:
    split: Split
    distortion: Distortion | None
    rank: int
    ranks: int

    def __getitem__(self, job: tuple[Tensor | np.ndarray, tuple[int, ...] | None]) -> Batch:
        rows, seed = torch.as_tensor(job[0]), job[1]
        if self.ranks == 1:
            mine = slice(None)
            x, *others, y = self.split.take(rows)
        else:  # where the batch runs short, a process repeats examples, and those do not count
            places = torch.arange(
                self.rank, max(len(rows), 2 * self.ranks), self.ranks, device=rows.device
            )
            mine = places % len(rows)  # type: ignore[assignment]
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
