"""The three matrix kernels that the time loops are made of: product, copy and transpose.

A BLAS would repack the weights at every step, and its threads would compete with torch's.
A matrix is an address and a stride between rows, both counted in elements.
"""

from functools import cache
from itertools import product as combinations
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from handgrad.compiler.cpu.jit import compiled, emitted
from handgrad.compiler.cpu.machine import CACHED_WEIGHTS, TILE_ROWS, TILE_VECTORS, VECTOR_BITS
from handgrad.compiler.cpu.vectors import I64, Value, Vectors

DEPTH = 256  # products are summed in blocks this long, for the caches and for accuracy


@emitted
def _tile(builder: ir.IRBuilder, bits: int, rows: Value, vectors: Value, *arguments: Value) -> None:
    """Jump to the code for a tile of that size."""
    done = builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(rows, I64(TILE_VECTORS)), vectors), done)
    for size in combinations(range(1, TILE_ROWS + 1), range(1, TILE_VECTORS + 1)):
        block = builder.append_basic_block()
        switch.add_case(I64(size[0] * TILE_VECTORS + size[1]), block)
        builder.position_at_end(block)
        _sized_tile(Vectors(builder, bits), *size, *arguments)
        builder.branch(done)
    builder.position_at_end(done)


def _sized_tile(
    v: Vectors, rows: int, vectors: int,
    c: Value, c_stride: Value, start: Value, start_stride: Value,
    a: Value, a_stride: Value, a_step: Value, b: Value, b_stride: Value, depth: Value,
    ahead: Value, ahead_step: Value,
) -> None:  # fmt: skip
    """c = start + a b. Each number of `a` is broadcast, and multiplies a row of `b`."""
    builder, cells = v.builder, list(combinations(range(rows), range(vectors)))
    ways = max(1, min(4, 8 // len(cells)))  # a small tile needs more sums in flight
    sums = [{cell: cgutils.alloca_once(builder, v.type) for cell in cells} for _ in range(ways)]
    for way, cell in combinations(sums, cells):
        builder.store(v.constant(0), way[cell])
    a, b, ahead = v.pointer(a), v.pointer(b), v.pointer(ahead)

    def accumulate(k: Value, into: dict[Any, Value]) -> None:
        v.prefetch(v.offset(ahead, (k, ahead_step)))
        b_row = [v.load(v.offset(b, (k, b_stride), (j, v.lanes))) for j in range(vectors)]
        for i in range(rows):
            a_ik = v.broadcast(v.offset(a, (i, a_stride), (k, a_step)))
            for j in range(vectors):
                builder.store(v.multiply_add(a_ik, b_row[j], builder.load(into[i, j])), into[i, j])

    whole = builder.sub(depth, builder.urem(depth, I64(ways)))
    with cgutils.for_range_slice(builder, I64(0), whole, I64(ways)) as (k, _):
        for place, way in enumerate(sums):
            accumulate(builder.add(k, I64(place)), way)
    with cgutils.for_range(builder, depth, start=whole) as rest:
        accumulate(rest.index, sums[0])

    def add(cell: tuple[int, int], value: Value) -> None:
        builder.store(v.add(builder.load(sums[0][cell]), value), sums[0][cell])

    for way, cell in combinations(sums[1:], cells):
        add(cell, builder.load(way[cell]))
    with builder.if_then(builder.icmp_signed("!=", start, I64(0))):
        for i, j in cells:
            add((i, j), v.load(v.offset(v.pointer(start), (i, start_stride), (j, v.lanes))))
    for i, j in cells:
        v.store(builder.load(sums[0][i, j]), v.offset(v.pointer(c), (i, c_stride), (j, v.lanes)))


def _put(v: Vectors, value: Value, to: Value, add: Value, mask: Value) -> None:
    with v.builder.if_else(v.builder.icmp_signed("!=", add, I64(0))) as (adding, setting):
        with adding:
            v.store(v.add(v.load(to, mask), value), to, mask)
        with setting:
            v.store(value, to, mask)


@emitted
def _move(
    builder: ir.IRBuilder, bits: int, to: Value, source: Value, add: Value, *counts: Value
) -> None:
    """One vector. `counts`, if given, are how many lanes to read and to write."""
    v = Vectors(builder, bits)
    read, write = map(v.first, counts) if counts else (None, None)
    _put(v, v.load(v.pointer(source), read), v.pointer(to), add, write)


@emitted
def _flip(
    builder: ir.IRBuilder, bits: int,
    to: Value, to_stride: Value, source: Value, source_stride: Value, add: Value, *counts: Value,
) -> None:  # fmt: skip
    """Transpose one square of vectors. `counts`, if given, are its rows, columns and width."""
    v = Vectors(builder, bits)

    def mask(line: int, lines: int, lanes: int) -> Value:
        if not counts:
            return None
        there = builder.icmp_signed("<", I64(line), counts[lines])
        return v.first(builder.select(there, counts[lanes], I64(0)))

    half = v.lanes // 2
    square = [
        v.load(v.offset(v.pointer(source), (i, source_stride)), mask(i, 0, 1))
        for i in range(v.lanes)
    ]
    zips = [
        [lane + side for lane in range(s, s + half) for side in (0, v.lanes)] for s in (0, half)
    ]
    for _ in range(v.lanes.bit_length() - 1):  # a perfect shuffle, log₂ lanes times over
        square = [v.shuffle(square[i], square[i + half], z) for i in range(half) for z in zips]
    for j, column in enumerate(square):
        _put(v, column, v.offset(v.pointer(to), (j, to_stride)), add, mask(j, 1, 2))


class Kernels(NamedTuple):
    product: int
    copy: int
    transpose: int


@cache
def kernels(bits: int) -> Kernels:
    lanes = VECTOR_BITS // bits
    panel = TILE_VECTORS * lanes
    line = 512 // bits

    def product(
        c: int, c_stride: int, start: int, start_stride: int,
        a: int, a_stride: int, a_step: int, b: int, b_stride: int, b_panel: int,
        rows: int, columns: int, depth: int, backwards: int,
    ) -> None:  # fmt: skip
        """c = start + a b, or a b if `start` is 0. `columns` is a whole number of vectors.

        `b` lies in panels a tile wide, `b_panel` apart, which `backwards` takes from last to first.
        """
        panels, tiles = -(-columns // panel), -(-rows // TILE_ROWS)
        fetch = columns * depth * bits // 8 > CACHED_WEIGHTS
        for turn in range(panels):
            left = (panels - 1 - turn if backwards else turn) * panel
            vectors = min(panel, columns - left) // lanes
            b_left = b + left // panel * b_panel
            for k in range(0, max(depth, 1), DEPTH):
                block = min(DEPTH, depth - k)
                first, stride = (start, start_stride) if k == 0 else (c, c_stride)
                # While this block is in use, the tiles take turns to fetch the next.
                ahead = b_left + (k + block) * b_stride
                if k + block == depth:
                    ahead = b_left + (-b_panel if backwards else b_panel)
                top = 0
                for tile in range(tiles):
                    # The tiles are equally high: 8 rows become 4 + 4, not 6 + 2.
                    height = (rows - top + tiles - tile - 1) // (tiles - tile)
                    _tile(bits, (
                        height, vectors, c + top * c_stride + left, c_stride,
                        first + top * stride + left if first else 0, stride,
                        a + top * a_stride + k * a_step, a_stride, a_step,
                        b_left + k * b_stride, b_stride, block,
                        ahead + tile * line, b_stride if fetch and tile * line < panel else 0,
                    ))  # fmt: skip
                    top += height

    def copy(
        to: int, to_stride: int, source: int, source_stride: int,
        rows: int, columns: int, width: int, add: int,
    ) -> None:  # fmt: skip
        """Copy or add a matrix, with zeros after its columns up to `width`."""
        whole = columns // lanes * lanes
        for _ in range(rows):
            for j in range(0, whole, lanes):
                _move(bits, (to + j, source + j, add))
            for j in range(whole, width, lanes):
                _move(bits, (to + j, source + j, add, columns - j, width - j))
            to += to_stride
            source += source_stride

    def transpose(
        to: int, to_stride: int, source: int, source_stride: int,
        rows: int, columns: int, width: int, add: int,
    ) -> None:  # fmt: skip
        """Copy or add the source's transpose, with zeros after its rows up to `width`."""
        for j in range(0, columns, lanes):
            for i in range(0, width, lanes):
                there, here = to + j * to_stride + i, source + i * source_stride + j
                if i + lanes <= rows and j + lanes <= columns:
                    _flip(bits, (there, to_stride, here, source_stride, add))
                else:
                    _flip(
                        bits,
                        (
                            there,
                            to_stride,
                            here,
                            source_stride,
                            add,
                            rows - i,
                            columns - j,
                            width - i,
                        ),
                    )

    announce = f"the float{bits} matrix kernels"
    return Kernels(
        compiled(product, bits, announce), compiled(copy, bits), compiled(transpose, bits)
    )
