"""Where a step's inputs, matrices and vectors come from.

A tensor that depends on no example is called a weight here, however it was computed. torch has just
computed it for the noted step, where autograd saw it. So each call takes it from its own tape.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from handgrad.compiler.graph import Graph, MatrixPart, Obstacle, Shapes, Value
from handgrad.compiler.reading.tape import Tape

LEAST_PATTERN_LIMIT = 1 << 14  # a matrix of zeros and ones may be this large, or as the weights are


class Source(NamedTuple):
    """Makes an array from one of a tape's tensors, by a chain of tensor methods."""

    place: int | None  # None for a fixed tensor
    methods: tuple[tuple[str, Any], ...] = ()  # each one's name and only argument
    fixed: Tensor | None = None

    def then(self, method: str, argument: Any) -> "Source":
        return self._replace(methods=(*self.methods, (method, argument)))

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        x: Any = self.fixed if self.place is None else tensors[self.place]
        for method, argument in self.methods:
            x = getattr(x, method)(argument)
        return x


class Number(NamedTuple):
    place: int
    value: float


class Noise(NamedTuple):
    kind: str  # "rand" or "randn"
    width: int


@dataclass
class Weight:
    place: int
    tensor: Tensor
    repeated_axes: tuple[int, ...] = ()  # along which it was expanded
    filling: Number | float | None = None  # if it was made with one number everywhere

    @property
    def distinct_shape(self) -> list[int]:
        return [1 if axis in self.repeated_axes else n for axis, n in enumerate(self.tensor.shape)]

    def source(self, shape: Sequence[int], axes: Sequence[int] | None = None) -> Source:
        """Gives its distinct numbers in that shape, after putting its axes in that order."""
        source, own = Source(self.place), self.distinct_shape
        if self.repeated_axes:
            source = source.then("__getitem__", tuple(slice(size) for size in own))
        if axes is not None and list(axes) != sorted(axes):
            source, own = source.then("permute", tuple(axes)), [own[axis] for axis in axes]
        return source if own == list(shape) else source.then("reshape", tuple(shape))


class Sources:
    def __init__(self, graph: Graph, x: Tensor) -> None:
        self._graph, self._device, self.dtype = graph, x.device, x.dtype
        self.inputs: list[Noise | Source] = []  # those after x; a source gives one step's rows
        self.matrices: list[Source] = []
        self.vectors: list[Source] = []
        self.conditions: list[Callable[[Tape], bool]] = []  # for the graph to hold for a tape
        self.used: set[int] = set()  # the places of the weights that have been read
        self._input_widths = [x[0].numel()]
        self._matrix_shapes: list[tuple[int, int]] = []
        self._vector_sizes: list[int] = []
        self._vector_of: dict[int, Value] = {}
        self._matrix_of: dict[tuple[int, ...], int] = {}

    def shapes(self, states: Sequence[int], outputs: Sequence[int]) -> Shapes:
        arrays = self._input_widths, self._matrix_shapes, self._vector_sizes
        return Shapes(*map(tuple, (*arrays, states, outputs)))  # type: ignore[arg-type]

    def _index(self, positions: np.ndarray) -> Tensor:
        return torch.from_numpy(positions).to(self._device)

    def _input(self, source: Noise | Source, width: int) -> Value:
        self.inputs.append(source)
        self._input_widths.append(width)
        return self._graph.leaf("input", width, len(self.inputs))

    def noise(self, kind: str, width: int) -> Value:
        return self._input(Noise(kind, width), width)

    def for_each_example(self, weight: Weight, columns: np.ndarray) -> Value:
        whole = self.vectors[self.vector(weight).detail.array]
        return self._input(whole.then("__getitem__", self._index(columns)), columns.shape[1])

    def _vector(self, source: Source, size: int) -> Value:
        self.vectors.append(source)
        self._vector_sizes.append(size)
        return self._graph.leaf("vector", size, len(self.vectors) - 1)

    def vector(self, weight: Weight) -> Value:
        if weight.place not in self._vector_of:
            self.used.add(weight.place)
            size = prod(weight.distinct_shape)
            self._vector_of[weight.place] = self._vector(weight.source([size]), size)
        return self._vector_of[weight.place]

    def gathered_vector(self, vector: Value, columns: np.ndarray) -> Value:
        whole = self.vectors[vector.detail.array]
        return self._vector(whole.then("__getitem__", self._index(columns)), len(columns))

    def _matrix(self, source: Source, rows: int, columns: int) -> int:
        self.matrices.append(source)
        self._matrix_shapes.append((rows, columns))
        return len(self.matrices) - 1

    def matrix(self, weight: Weight, axes: Sequence[int], columns: int) -> int:
        """The weight with its axes in that order, as rows of that many columns."""
        key = weight.place, columns, *axes
        if key not in self._matrix_of:
            self.used.add(weight.place)
            rows = prod(weight.distinct_shape) // columns
            self._matrix_of[key] = self._matrix(weight.source([rows, columns], axes), rows, columns)
        return self._matrix_of[key]

    def gathered_rows(self, part: MatrixPart, rows: np.ndarray) -> MatrixPart:
        source = self.matrices[part.array].then("__getitem__", self._index(part.row + rows))
        _, columns = self._matrix_shapes[part.array]
        return MatrixPart(self._matrix(source, len(rows), columns))

    def pattern(
        self, rows: int, columns: int, is_one: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> MatrixPart:
        """A fixed matrix of zeros and ones, given by a rule for row i and column j."""
        if rows * columns > max(LEAST_PATTERN_LIMIT, 2 * sum(map(prod, self._matrix_shapes))):
            raise Obstacle("works on a matrix for each example, or rearranges a very long row")
        ones = self._index(is_one(*np.indices((rows, columns), sparse=True))).float()
        return MatrixPart(self._matrix(Source(None, fixed=ones), rows, columns))

    def pinned(self, number: Number | float) -> float:
        """A number's present value. If it changes, the step is read again."""
        if not isinstance(number, Number):
            return number
        self.conditions.append(lambda tape: tape.numbers[number.place] == number.value)
        return number.value

    def pinned_index(self, weight: Weight) -> Tensor:
        place, index = weight.place, weight.tensor.clone()
        self.used.add(place)
        self.conditions.append(lambda tape: torch.equal(tape.tensors[place], index))
        return index.cpu()
