"""Batches cut from whole tensors, which is many times faster than fetching example by example."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from torch import Tensor


class Batches:
    """`order()` gives each pass's order of examples. Without it they come as they are."""

    def __init__(
        self, x: Tensor, y: Tensor, size: int, order: Callable[[], Tensor] | None = None
    ) -> None:
        self.x, self.y, self.order = x, y, order
        self.edges = [*range(0, len(x), size), len(x)]
        if size > 1 and len(x) > size and len(x) % size == 1:
            del self.edges[-2]  # batch norm cannot train on one example: it joins the batch before

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = self.order().to(self.x.device) if self.order else None
        for start, end in pairwise(self.edges):
            if order is None:
                yield self.x[start:end], self.y[start:end]
            else:
                chosen = order[start:end]
                yield self.x.index_select(0, chosen), self.y.index_select(0, chosen)
