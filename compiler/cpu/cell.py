"""A cell's `step` and `step_backward` as kernels over a block of rows and units.

A row of `a` holds the pre-activations, `units` apart. A row's record holds its states, and at
`kept` whatever else step_backward reads, `field` apart. A row of `d` holds the states' gradients.
Fields are whole vectors, and nothing reads what lands in their spare lanes.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from handgrad.compiler.cpu.jit import compiled, digest, emitted
from handgrad.compiler.cpu.vectors import I64, Value, Vectors
from handgrad.compiler.program import Programs

_CELLS: dict[int, tuple[Programs, int]] = {}  # by digest: only a number passes into Numba


class Block(NamedTuple):
    a: Value  # or, backward, where its gradient goes, and after it the parameters'
    a_stride: Value
    parameters: Value
    previous: Value
    new: Value
    kept: Value  # 0 if nothing is to be kept
    record: Value
    field: Value
    rows: Value
    units: Value


class Place(NamedTuple):
    """One turn of the loop over a block."""

    v: Vectors
    row: Value
    unit: Value
    mask: Value  # the lanes that hold units

    def fields(
        self, names: Sequence[str], address: Value, gap: Value, stride: Value
    ) -> dict[str, Value]:
        first = self.v.offset(self.v.pointer(address), (self.row, stride), (self.unit, 1))
        return {name: self.v.offset(first, (place, gap)) for place, name in enumerate(names)}

    def recorded(self, programs: Programs, block: Block) -> dict[str, Value]:
        return (
            self.fields(programs.parameters, block.parameters, block.units, 0)
            | self.fields(programs.previous, block.previous, block.field, block.record)
            | self.fields(programs.states, block.new, block.field, block.record)
            | self.fields(programs.kept, block.kept, block.field, block.record)
        )


def _places(builder: ir.IRBuilder, bits: int, block: Block) -> Iterator[Place]:
    """Emits the loops, with the caller's code as the body of each.

    A step is one long chain of dependent instructions, so two registers go through it side by side.
    """
    one, two = Vectors(builder, bits), Vectors(builder, bits, registers=2)
    in_pairs = builder.and_(builder.add(block.units, I64(one.lanes - 1)), I64(-two.lanes))
    with cgutils.for_range(builder, block.rows) as row:
        for v, start, end in ((two, I64(0), in_pairs), (one, in_pairs, block.units)):
            with cgutils.for_range_slice(builder, start, end, I64(v.lanes)) as (unit, _):
                yield Place(v, row.index, unit, v.first(builder.sub(block.units, unit)))


@emitted
def _forward(builder: ir.IRBuilder, key: int, *arguments: Value) -> None:
    (programs, bits), block = _CELLS[key], Block(*arguments)
    for place in _places(builder, bits, block):
        at = place.recorded(programs, block)
        a = place.fields(programs.slots, block.a, block.units, block.a_stride)
        values = programs.forward.evaluate(place.v, at | a)
        for name in programs.states:
            place.v.store(values[name], at[name])
        with builder.if_then(builder.icmp_signed("!=", block.kept, I64(0))):
            for name in programs.kept:
                place.v.store(values[name], at[name])


@emitted
def _backward(
    builder: ir.IRBuilder, key: int, d: Value, d_stride: Value, *arguments: Value
) -> None:
    (programs, bits), block = _CELLS[key], Block(*arguments)
    for place in _places(builder, bits, block):
        incoming = place.fields(programs.incoming, d, block.field, d_stride)
        gradients = programs.backward.evaluate(place.v, place.recorded(programs, block) | incoming)
        names = programs.slots + programs.parameters
        for name, to in place.fields(names, block.a, block.units, block.a_stride).items():
            place.v.store(gradients[name], to, place.mask)
        for name, to in zip(programs.previous, incoming.values(), strict=True):
            place.v.store(gradients.get(name, place.v.constant(0)), to)


@cache
def kernels(programs: Programs, bits: int) -> tuple[int, int]:
    key = digest((programs, bits))
    _CELLS[key] = programs, bits

    def step(
        a: int, a_stride: int, parameters: int, previous: int, new: int, kept: int,
        record: int, field: int, rows: int, units: int,
    ) -> None:  # fmt: skip
        _forward(key, (a, a_stride, parameters, previous, new, kept, record, field, rows, units))

    def step_backward(
        da: int, da_stride: int, d: int, d_stride: int, parameters: int,
        previous: int, new: int, kept: int, record: int, field: int, rows: int, units: int,
    ) -> None:  # fmt: skip
        _backward(key, (
            d, d_stride, da, da_stride, parameters, previous, new, kept, record, field, rows, units,
        ))  # fmt: skip

    return compiled(step, key, f"a cell's float{bits} equations"), compiled(step_backward, key)
