"""A pass's row stages as one kernel, which takes the stage's number.

Widths and addresses are arguments, so other sizes never need another kernel. A slot is a whole
number of vectors long, and nothing reads what lands in its spare lanes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from handgrad.compiler.cpu.elementary import Arithmetic
from handgrad.compiler.cpu.jit import compiled, digest, emitted
from handgrad.compiler.cpu.vectors import I64, Value
from handgrad.compiler.graph import REDUCTIONS
from handgrad.compiler.stages import Area, RowStage

_COMBINE = {"sum": ("add", 0.0), "max": ("maximum", float("-inf"))}


class Read(NamedTuple):
    area: int
    is_repeated: bool  # one number stands for the whole row


class Write(NamedTuple):
    place: int
    area: int
    is_tight: bool  # another value follows at once, so the spare lanes must stay untouched


class RowProgram(NamedTuple):
    """A stage without its sizes. The reads come first among the places, then the instructions."""

    reads: tuple[Read, ...]
    instructions: tuple[tuple[Any, ...], ...]  # an operation, and a constant or operands' places
    writes: tuple[Write, ...]

    @staticmethod
    def of(stage: RowStage) -> "RowProgram":
        place = {value: k for k, value in enumerate([*stage.reads, *stage.values])}
        reads = [Read(int(slot.area), x.width < stage.width) for x, slot in stage.reads.items()]
        instructions = [
            (value.operation, *([place[x] for x in value.operands] or [value.detail]))
            for value in stage.values
        ]
        writes = [
            Write(
                place[x], int(slot.area), slot.whole.operation == "join" and slot.area != Area.SUMS
            )
            for x, slot in stage.writes
        ]
        return RowProgram(tuple(reads), tuple(instructions), tuple(writes))


_PROGRAMS: dict[int, tuple[tuple[RowProgram, ...], int]] = {}  # only a number passes into Numba


@cache
def kernel(programs: tuple[RowProgram, ...], bits: int, announce: str | None) -> int:
    key = digest((programs, bits))
    _PROGRAMS[key] = programs, bits

    def along_rows(
        stage: int, offsets: int, bases: int, strides: int, rows: int, width: int
    ) -> None:
        """`offsets` lists the reads' and then the writes'. The other two list each area's."""
        _any_stage(key, (stage, offsets, bases, strides, rows, width))

    return compiled(along_rows, key, announce)


@emitted
def _any_stage(builder: ir.IRBuilder, key: int, stage: Value, *arguments: Value) -> None:
    programs, bits = _PROGRAMS[key]
    done = builder.append_basic_block()
    switch = builder.switch(stage, done)
    for number, program in enumerate(programs):
        block = builder.append_basic_block()
        switch.add_case(I64(number), block)
        builder.position_at_end(block)
        _stage(builder, bits, program, *arguments)
        builder.branch(done)
    builder.position_at_end(done)


def _stage(
    builder: ir.IRBuilder,
    bits: int,
    program: RowProgram,
    offsets: Value,
    bases: Value,
    strides: Value,
    rows: Value,
    width: Value,
) -> None:
    def entry(table: Value, place: int) -> Value:
        return builder.load(builder.gep(builder.inttoptr(table, I64.as_pointer()), [I64(place)]))

    v = Arithmetic(builder, bits)
    areas = [read.area for read in program.reads] + [write.area for write in program.writes]
    offset = [entry(offsets, place) for place in range(len(areas))]
    base = {area: v.pointer(entry(bases, area)) for area in areas}
    stride = {area: entry(strides, area) if area < Area.FIXED else 0 for area in areas}

    with cgutils.for_range(builder, rows) as row:
        start = {area: v.offset(base[area], (row.index, stride[area])) for area in base}

        def pointer(access: int, column: Value | int) -> Value:
            return v.offset(start[areas[access]], (column, 1), (offset[access], 1))

        _along_row(v, program, pointer, width)


def _along_row(
    v: Arithmetic, program: RowProgram, pointer: Callable[[int, Any], Value], width: Value
) -> None:
    """A sum gathers its terms lane by lane, and the lanes are added up at the row's end."""
    builder, totals = v.builder, {}
    for place, (operation, *_) in enumerate(program.instructions, len(program.reads)):
        if operation in REDUCTIONS:
            totals[place] = cgutils.alloca_once(builder, v.type)
            builder.store(v.constant(_COMBINE[operation][1]), totals[place])
    values = {
        place: v.broadcast(pointer(place, 0))
        for place, read in enumerate(program.reads)
        if read.is_repeated
    }
    with cgutils.for_range_slice(builder, I64(0), width, I64(v.lanes)) as (column, _):
        mask = v.first(builder.sub(width, column))
        for place, read in enumerate(program.reads):
            if not read.is_repeated:
                values[place] = v.load(pointer(place, column))
        for place, (operation, *rest) in enumerate(program.instructions, len(program.reads)):
            if operation == "constant":
                values[place] = v.constant(float(rest[0]))
            elif operation in REDUCTIONS:
                combine, neutral = _COMBINE[operation]
                term = builder.select(mask, values[rest[0]], v.constant(neutral))
                builder.store(getattr(v, combine)(builder.load(totals[place]), term), totals[place])
            else:
                values[place] = getattr(v, operation)(*(values[operand] for operand in rest))
        _write(v, program, pointer, values, column, mask)
    for place, lanes in totals.items():
        combine, _ = _COMBINE[program.instructions[place - len(program.reads)][0]]
        total = v.fold(getattr(v, combine), builder.load(lanes))
        _write(v, program, pointer, {place: total}, 0, v.first(I64(1)))


def _write(
    v: Arithmetic,
    program: RowProgram,
    pointer: Callable[[int, Any], Value],
    values: dict[int, Value],
    column: Value | int,
    mask: Value,
) -> None:
    for access, write in enumerate(program.writes, len(program.reads)):
        if write.place in values:
            value, to = values[write.place], pointer(access, column)
            if write.area == Area.SUMS:
                value = v.add(v.load(to), value)
            v.store(value, to, mask if write.is_tight else None)
