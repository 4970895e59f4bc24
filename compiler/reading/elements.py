"""Follows each single number of a cell's tensors, so that any rearrangement can be understood.

A tensor that depends on the examples is shadowed by a tensor of labels. A label says whose example
the number is, and which column of which value of the graph it is. To see what `chunk`, `view` or
`transpose` does, it is enough to apply it to the labels. Arithmetic then turns labels into values.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handgrad.compiler.graph import Graph, MatrixPart, Obstacle, Value
from handgrad.compiler.reading.sources import Number, Sources, Weight

MOST_RUNS = 32  # a row in more stretches than this is gathered by a product with zeros and ones
MOST_ROWS = 32  # that an example may have in a product or a sum, such as one for each head
MIXES = "mixes examples"


class Elements:
    """With `always_gathers`, no row is cut: a product gathers whatever is not a whole value."""

    def __init__(self, graph: Graph, sources: Sources, batch: int, always_gathers: bool) -> None:
        self.graph, self.sources, self.batch = graph, sources, batch
        self._always_gathers = always_gathers
        # The values lie end to end, and a position is a column of that long row.
        self._values: list[Value] = []
        self._firsts: list[int] = []
        self._first_of: dict[Value, int] = {}
        self._end = 0

    # A label is position · (batch + 1) + example. A weight has the example number `batch`.

    def _label(self, positions: Any, examples: Any) -> Tensor:
        return torch.from_numpy(np.asarray(positions * (self.batch + 1) + examples))

    def _split(self, labels: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(labels.numpy(), self.batch + 1)

    def _positions(self, value: Value, width: int) -> np.ndarray:
        if value not in self._first_of:
            self._values.append(value)
            self._firsts.append(self._end)
            self._first_of[value] = self._end
            self._end += max(1, value.width)
        return self._first_of[value] + np.arange(width) * (value.width > 1)

    def of_examples(self, value: Value, shape: Sequence[int], axis: int = 0) -> Tensor:
        """The labels of a tensor that holds `value` for each example, along that axis."""
        others = [size for k, size in enumerate(shape) if k != axis]
        labels = self._label(self._positions(value, value.width), np.arange(self.batch)[:, None])
        return labels.view(self.batch, *others).movedim(0, axis)

    def labels(self, x: Tensor | Weight | Number | float) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if not isinstance(x, Weight):
            return self._label(self._positions(self.number(x), 1)[0], self.batch)
        if x.filling is not None:
            return self.labels(x.filling).expand(x.tensor.shape)
        value = self.sources.vector(x)
        labels = self._label(self._positions(value, value.width), self.batch)
        return labels.view(x.distinct_shape).expand(x.tensor.shape)

    def number(self, x: Number | float) -> Value:
        return self.graph.number(x.place) if isinstance(x, Number) else self.graph.constant(x)

    # From labels to values

    def by_example(self, labels: Tensor) -> Value:
        """The value of a tensor whose first axis goes over the examples."""
        positions, examples = self._split(labels.reshape(self.batch, -1))
        is_own = (examples == np.arange(self.batch)[:, None]) | (examples == self.batch)
        if not is_own.all():
            raise Obstacle(MIXES)
        return self.graph.spread(self._common_row(positions), positions.shape[1])

    def _common_row(self, positions: np.ndarray) -> Value:
        if (positions != positions[0]).any():
            raise Obstacle("treats each example in another way")
        return self._row(positions[0])

    def _completed(self, examples: np.ndarray) -> np.ndarray:
        """Weights that were joined to the examples' rows belong to those examples."""
        is_weight = examples == self.batch
        if is_weight.any():
            indices: Sequence[np.ndarray] = np.indices(examples.shape, sparse=True)
            for index in indices:
                if index.size == self.batch and ((examples == index) | is_weight).all():
                    return np.broadcast_to(index, examples.shape)
        return examples

    def _order(self, examples: np.ndarray) -> np.ndarray:
        """(batch, n): for each example, where its numbers are in the flattened tensor."""
        counts = np.bincount(examples.ravel(), minlength=self.batch + 1)
        if counts[-1] or (counts[:-1] != counts[0]).any() or counts[0] == 0:
            raise Obstacle("treats each example in another way")
        return np.argsort(examples.ravel(), kind="stable").reshape(self.batch, -1)

    def _row(self, positions: np.ndarray) -> Value:
        """The value that has these positions' numbers, or the one number that they all are."""
        pieces: list[tuple[Value, int]] = []
        start = 0
        while start < len(positions) and len(pieces) <= MOST_RUNS:
            piece, length = self._run(positions[start:])
            pieces.append((piece, length))
            start += length
        if len(pieces) == 1:
            (piece, _), *_ = pieces
            is_cut = piece.operation == "slice" and piece.operands[0].operation != "vector"
            if not (is_cut and self._always_gathers):
                return piece
        elif len(pieces) <= MOST_RUNS and not self._always_gathers:
            return self.graph.join([self.graph.spread(*piece) for piece in pieces])
        owners = np.searchsorted(self._firsts, positions, "right") - 1
        used, which = np.unique(owners, return_inverse=True)
        values = [self.graph.spread(self._values[k], max(1, self._values[k].width)) for k in used]
        starts = np.cumsum([0, *(value.width for value in values)])
        columns = positions - np.array(self._firsts)[owners] + starts[which]
        return self._gathered(values[0] if len(values) == 1 else self.graph.join(values), columns)

    def _run(self, positions: np.ndarray) -> tuple[Value, int]:
        """The longest first stretch that is one slice, or one number repeated; and its length."""
        owner = bisect_right(self._firsts, positions[0]) - 1
        value, column = self._values[owner], int(positions[0]) - self._firsts[owner]
        repeats = _leading(positions == positions[0])
        if repeats > 1 or value.width == 0:
            return self.graph.slice(value, column, 1), repeats
        ahead = positions[: value.width - column]
        length = _leading(ahead == positions[0] + np.arange(len(ahead)))
        return self.graph.slice(value, column, length), length

    def _gathered(self, x: Value, columns: np.ndarray) -> Value:
        """Those columns of x. If x is made by products, their weights are rearranged instead."""
        if x.width <= 1:
            return self.graph.spread(x, len(columns))
        if x.operation == "add":
            return self._gathered(x.operands[0], columns) + self._gathered(x.operands[1], columns)
        if x.operation == "slice":
            return self._gathered(x.operands[0], x.detail + columns)
        if x.operation == "vector":
            return self.sources.gathered_vector(x, columns)
        if x.operation == "product":
            matrix = self.sources.gathered_rows(x.detail, columns)
            return self.graph.product(x.operands[0], matrix, len(columns))
        matrix = self.sources.pattern(len(columns), x.width, lambda i, j: columns[i] == j)
        return self.graph.product(x, matrix, len(columns))

    # Arithmetic

    def each(self, function: Callable[..., Value], *arguments: Any, **options: Any) -> Tensor:
        """Apply an element-wise function. Arguments that are no tensors or numbers pass through."""
        given = [*arguments, *options.values()]
        tensors = {k: x for k, x in enumerate(given) if isinstance(x, Tensor | Weight)}
        spread = torch.broadcast_tensors(*map(self.labels, tensors.values()))
        positions, examples = zip(*map(self._split, spread), strict=True)
        example = np.minimum.reduce(examples)
        if any(((own != example) & (own != self.batch)).any() for own in examples):
            raise Obstacle(MIXES)
        example = self._completed(example)
        order = self._order(example)

        values = [self.number(x) if isinstance(x, Number) else x for x in given]
        for (k, x), own in zip(tensors.items(), positions, strict=True):
            rows = own.ravel()[order]
            if isinstance(x, Weight) and (rows != rows[0]).any():  # such as a stored dropout mask
                columns = rows - self._first_of[self.sources.vector(x)]
                values[k] = self.sources.for_each_example(x, columns)
            else:
                values[k] = self._common_row(rows)
        count = len(arguments)
        result = function(*values[:count], **dict(zip(options, values[count:], strict=True)))
        return self._placed(self._positions(result, order.shape[1]), order, example)

    def _placed(self, row: np.ndarray, order: np.ndarray, example: np.ndarray) -> Tensor:
        positions = np.empty(example.size, np.int64)
        positions[order] = row
        return self._label(positions.reshape(example.shape), example)

    def along_last(self, function: Callable[[Value], Value], labels: Tensor) -> Tensor:
        """Apply a function to each row along the last axis. Its result may have another width."""
        positions, examples = self._split(labels.reshape(-1, labels.shape[-1]))
        example = examples.min(1)
        if ((examples != example[:, None]) & (examples != self.batch)).any():
            raise Obstacle(MIXES)
        order = self._order(example)
        if order.shape[1] > MOST_ROWS:
            raise Obstacle("works on a matrix for each example")
        results = []
        for rows in order.T:
            result = function(
                self.graph.spread(self._common_row(positions[rows]), labels.shape[-1])
            )
            results.append(self._positions(result, result.width))
        new = np.empty((len(example), len(results[0])), np.int64)
        new[order] = np.stack(results)
        return self._label(new, example[:, None]).view(*labels.shape[:-1], -1)

    def reduce(self, operation: str, labels: Tensor, axes: Sequence[int]) -> Tensor:
        """The "sum" or "max" over those axes, which are kept with size 1."""
        axes = sorted(axis % labels.dim() for axis in axes)
        shape = [1 if axis in axes else size for axis, size in enumerate(labels.shape)]
        rows = labels.movedim(axes, list(range(-len(axes), 0))).flatten(-len(axes))
        terms, sums = rows.shape[-1], rows[..., 0].numel() // self.batch
        if terms < sums and terms <= MOST_ROWS:  # many short sums are a few wide additions
            combine, total = "add" if operation == "sum" else "maximum", rows[..., 0]
            for k in range(1, terms):
                total = self.each(lambda x, y: x.then(combine, y), total, rows[..., k])
            return total.reshape(shape)
        return self.along_last(lambda x: self.graph.reduce(operation, x), rows).view(shape)

    def product(self, labels: Tensor, matrix: MatrixPart, width: int) -> Tensor:
        return self.along_last(lambda x: self.graph.product(x, matrix, width), labels)

    def noise(self, kind: str, like: Tensor | Weight) -> Tensor:
        """Fresh random numbers for each step, in a tensor's shape."""
        if isinstance(like, Tensor):
            example = self._completed(self._split(like)[1])
            order = self._order(example)
            value = self.sources.noise(kind, order.shape[1])
            return self._placed(self._positions(value, value.width), order, example)
        shape = list(like.tensor.shape)
        if self.batch not in shape:
            raise Obstacle("draws random numbers that all examples share")
        value = self.sources.noise(kind, like.tensor.numel() // self.batch)
        return self.of_examples(value, shape, shape.index(self.batch))


def _leading(holds: np.ndarray) -> int:
    """How many are true before the first that is false."""
    return len(holds) if holds.all() else int(holds.argmin())
