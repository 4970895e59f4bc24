"""The tables from which the time loop reads what to do. It was compiled once, for all cells.

Python fills them as named tuples of integers, and the loop reads them as records. A field that
holds a list is that list's address. Offsets, strides and tensors' addresses count elements.
"""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from handgrad.compiler.cpu.vectors import I64, Value

NONE = -1  # in place of an area or an array


class Functions(NamedTuple):
    """Addresses of machine code."""

    product: int
    copy: int
    transpose: int
    along_rows: int
    thread_number: int
    thread_count: int
    yield_core: int


class Sizes(NamedTuple):
    itemsize: int
    lanes: int
    panel: int  # the columns of a product's tile
    gradients: int  # all the weights' gradients lie end to end


class Team(NamedTuple):
    """Threads form groups, which have their own sequences and never wait for one another.

    In a group, each slice has its own columns of every value, and so its own part of the weights.
    """

    groups: int
    slices: int
    alone: int  # whether one thread does every group's work
    sequences: int  # in a group, at most
    chunk: int  # how many rows share a product outside the loop


class Scratch(NamedTuple):
    """Where each part of a thread's own memory starts."""

    steps: int
    step: int
    carried: int  # two steps' gradients, which take turns
    fixed: int
    sums: int
    sums_size: int
    gathered: int  # the operand of a matrix's gradient
    tile: int
    size: int


class Plan(NamedTuple):
    functions: Functions
    sizes: Sizes
    team: Team
    scratch: Scratch
    is_backward: int
    keeps: int  # whether every row has a record, or only a chunk's rows
    adds: int  # whether the gradients start as zeros, and all is added to them
    strides: int  # a list of each area's
    work: int  # a list of each slice's Work


class Work(NamedTuple):
    """What one slice does, as lists."""

    before: int  # Stage
    loop: int
    after: int
    products: int  # Product
    constants: int  # Transfer, once
    states_in: int
    states_out: int
    rows_in: int  # Transfer, at every step
    rows_out: int
    traced: int
    fetches: int  # Fetch
    matrix_gradients: int
    vector_gradients: int


class Place(NamedTuple):
    area: int
    offset: int


class Stage(NamedTuple):
    product: int  # its number in `Work.products`, or NONE for a row stage
    number: int  # a row stage's, in the kernel
    offsets: int  # a list
    width: int


class Weights(NamedTuple):
    """A slice's rows of a matrix. They come in runs, such as its units of each gate."""

    first: int  # the offset of the first one, in the matrix or among the gradients
    stride: int
    size: int  # of a row
    rows: int
    run: int
    gap: int  # the rows from one run's start to the next one's


class Product(NamedTuple):
    array: int
    weights: Weights
    panels: int  # where the weights are laid out
    held: int  # how many of their rows fit there at a time
    is_transposed: int
    operand: Place
    start: Place
    to: Place
    # A slice's rows give a part of every column of a transposed product.
    parts: int
    parts_size: int
    parts_stride: int
    first_column: int
    columns: int


class Transfer(NamedTuple):
    """Some columns of one of the caller's arrays, and their place in the loop's memory."""

    array: int
    column: int
    columns: int
    place: Place


class Fetch(NamedTuple):
    array: int
    in_next_chunk: int  # whether it is needed then, or at this chunk's end


class MatrixGradient(NamedTuple):
    weights: Weights
    d: Place
    array: int  # the input that the matrix multiplied, or NONE
    x: Place  # with an array, the offset is its column


class VectorGradient(NamedTuple):
    first: int
    columns: int
    sums: int


class Job(NamedTuple):
    plan: int
    steps: int
    starts: int  # a list of each step's first row
    bounds: int  # a list of each group's first sequence
    strides: int  # a list with an entry for each array


class Call(NamedTuple):
    job: Job
    addresses: int  # a list with an entry for each array, which is 0 if there is none
    threads: int  # a list with THREAD_INTEGERS for each thread
    scratch: int
    records: int
    gradients: int
    shares: int  # the later groups' shares of the gradients


# A thread has its signals, and then its areas' current addresses on cache lines of their own.
BASES_AT, THREAD_INTEGERS = 16, 48


def _integers(row: Any) -> Iterator[int]:
    if isinstance(row, tuple):
        for field in row:
            yield from _integers(field)
    else:
        yield row


class Tables:
    """Keeps lists in memory for as long as it lives."""

    def __init__(self) -> None:
        self._lists: list[array[int]] = []

    def add(self, rows: Iterable[Any]) -> int:
        """The address of a list's first row. The number of rows lies just before it."""
        rows = tuple(rows)
        self._lists.append(array("q", [len(rows), *_integers(rows)]))
        return self._lists[-1].buffer_info()[0] + 8


def _dtype(kind: Any) -> np.dtype:
    if kind is int:
        return np.dtype(np.int64)
    return np.dtype([(name, _dtype(field)) for name, field in kind.__annotations__.items()])


def _reader(kind: Any) -> Any:
    """A function for kernels that gives row k of a list of that kind."""
    record = numba.from_dtype(_dtype(kind))

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, given: Any) -> Value:
        address = builder.add(given[0], builder.mul(given[1], I64(record.size)))
        return builder.inttoptr(address, context.get_value_type(record))

    return intrinsic(lambda _, rows, k: (record(numba.int64, numba.int64), generate))


call_at, plan_at, work_at, stage_at = map(_reader, (Call, Plan, Work, Stage))
product_at, transfer_at, fetch_at = map(_reader, (Product, Transfer, Fetch))
matrix_gradient_at, vector_gradient_at = map(_reader, (MatrixGradient, VectorGradient))
