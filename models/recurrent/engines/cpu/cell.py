"""A cell's `step` and `step_backward` as kernels over a block of rows and units.

A row of `a` holds the pre-activations, `width` units each. A row's record holds its states, and at
`kept` whatever else step_backward reads, `field` apart. A row of `d` holds the states' gradients.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from handgrad.models.recurrent.engines.cpu.jit import compiled, digest, emitted
from handgrad.models.recurrent.engines.cpu.vectors import I64, Value, Vectors
from handgrad.models.recurrent.engines.program import Programs


class Cell(NamedTuple):
    programs: Programs
    bits: int


_CELLS: dict[int, Cell] = {}  # by digest, since only a number can pass into Numba as a constant


@contextmanager
def _each_vector(
    v: Vectors, programs: Programs, parameters: Value, previous: Value, new: Value, kept: Value,
    record: Value, field: Value, rows: Value, width: Value,
) -> Iterator[tuple[Value, Value, dict[str, Value]]]:  # fmt: skip
    """Loops over the block. Gives the row, the unit, and where each named value is."""
    with (
        cgutils.for_range(v.builder, rows) as loop,
        cgutils.for_range_slice(v.builder, I64(0), width, I64(v.lanes)) as (unit, _),
    ):
        places = _fields(v, programs.parameters, parameters, width, (unit, 1))
        for names, address in (
            (programs.previous, previous),
            (programs.states, new),
            (programs.kept, kept),
        ):
            places |= _fields(v, names, address, field, (loop.index, record), (unit, 1))
        yield loop.index, unit, places


def _fields(
    v: Vectors, names: tuple[str, ...], address: Value, gap: Value, *terms: tuple[Value, Value]
) -> dict[str, Value]:
    return {
        name: v.offset(v.pointer(address), (place, gap), *terms) for place, name in enumerate(names)
    }


@emitted
def _forward(builder: ir.IRBuilder, key: int, a: Value, a_stride: Value, *block: Value) -> None:
    programs, bits = _CELLS[key]
    v, kept, width = Vectors(builder, bits), block[3], block[-1]
    with _each_vector(v, programs, *block) as (row, unit, places):
        sources = places | _fields(v, programs.slots, a, width, (row, a_stride), (unit, 1))
        values = programs.forward.evaluate(v, lambda name: v.load(sources[name]))
        for name in programs.states:
            v.store(values[name], places[name])
        with builder.if_then(builder.icmp_signed("!=", kept, I64(0))):  # inference keeps nothing
            for name in programs.kept:
                v.store(values[name], places[name])


@emitted
def _backward(
    builder: ir.IRBuilder, key: int, da: Value, da_stride: Value, d: Value, d_stride: Value,
    units: Value, *block: Value,
) -> None:  # fmt: skip
    """Fills `da` with the gradients of the slots and the parameters, and takes `d` one step back."""
    programs, bits = _CELLS[key]
    v, field, width = Vectors(builder, bits), block[-3], block[-1]
    with _each_vector(v, programs, *block) as (row, unit, places):
        incoming = _fields(v, programs.incoming, d, field, (row, d_stride), (unit, 1))
        gradients = programs.backward.evaluate(v, lambda name: v.load((places | incoming)[name]))
        real = v.first(builder.sub(units, unit))  # NaN in the padding must not reach a product
        names = programs.slots + programs.parameters
        for name, place in _fields(v, names, da, width, (row, da_stride), (unit, 1)).items():
            v.store(builder.select(real, gradients[name], v.constant(0)), place)
        for name, place in zip(programs.previous, incoming.values(), strict=True):
            v.store(gradients.get(name, v.constant(0)), place)


@cache
def kernels(programs: Programs, bits: int) -> tuple[int, int]:
    key = digest((programs, bits))
    _CELLS[key] = Cell(programs, bits)

    def step(
        a: int, a_stride: int, parameters: int, previous: int, new: int, kept: int,
        record: int, field: int, rows: int, width: int,
    ) -> None:  # fmt: skip
        _forward(key, (a, a_stride, parameters, previous, new, kept, record, field, rows, width))

    def step_backward(
        da: int, da_stride: int, d: int, d_stride: int, units: int,
        parameters: int, previous: int, new: int, kept: int,
        record: int, field: int, rows: int, width: int,
    ) -> None:  # fmt: skip
        _backward(key, (
            da, da_stride, d, d_stride, units,
            parameters, previous, new, kept, record, field, rows, width,
        ))  # fmt: skip

    return compiled(step, key, f"a cell's float{bits} equations"), compiled(step_backward, key)
