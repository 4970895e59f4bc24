"""A thread's part of a call: its sequences, its memory, and its meetings with the others.

`p` is the Plan and `c` the Call. A matrix is a pair (address, row stride).
"""

from typing import Any, NamedTuple

from llvmlite import ir

from handgrad.compiler.cpu.jit import emitted, helper
from handgrad.compiler.cpu.machine import CACHE_LINE
from handgrad.compiler.cpu.tables import BASES_AT, THREAD_INTEGERS
from handgrad.compiler.cpu.vectors import I32, I64, Value, Vectors
from handgrad.compiler.stages import Area

Record = Any  # a row of a table
Matrix = tuple[int, int]
PREVIOUS, RECORD, KEPT, STEPS, STEP, INCOMING, OUTGOING, FIXED, SUMS = map(int, Area)
FINISHED, MET = range(2)  # the kinds of signal
MOST_FETCHED = 65536  # bytes
SPINS = 20_000  # before a waiting thread offers its core to others


class Share(NamedTuple):
    thread: int
    group: int
    slice: int
    scratch: int
    bases: int  # a list of where each area's current rows start
    first_sequence: int
    sequences: int


class Chunk(NamedTuple):
    """The steps that share one run of the stages outside the loop."""

    number: int
    start: int
    end: int
    rows: int
    record: int  # of its first row


@emitted
def call(builder: ir.IRBuilder, has_result: int, function: Value, *arguments: Value) -> Value:
    kind = ir.FunctionType(I32 if has_result else ir.VoidType(), [I64] * len(arguments))
    result = builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)
    return builder.sext(result, I64) if has_result else None


@emitted
def _access(builder: ir.IRBuilder, shared: int, first: Value, place: Value, *new: Value) -> Value:
    """Read an integer, or write one. Who sees a `shared` one sees its writer's earlier work."""
    pointer = builder.gep(builder.inttoptr(first, I64.as_pointer()), [place])
    if not new:
        return builder.load_atomic(pointer, "acquire", 8) if shared else builder.load(pointer)
    if shared:
        builder.store_atomic(new[0], pointer, "release", 8)
    else:
        builder.store(new[0], pointer)
    return None


@helper
def item(integers: int, place: int) -> int:
    return _access(0, (integers, place))


@helper
def count(rows: int) -> int:
    """The length of a list that `Tables` made."""
    return _access(0, (rows, -1))


@helper
def share(p: Record, c: Record, thread: int) -> Share:
    group = thread // p.team.slices
    first, end = item(c.job.bounds, group), item(c.job.bounds, group + 1)
    scratch = c.scratch + thread * p.scratch.size
    bases = c.threads + 8 * (thread * THREAD_INTEGERS + BASES_AT)
    _access(0, (bases, STEP, scratch + p.scratch.step))
    _access(0, (bases, FIXED, scratch + p.scratch.fixed))
    _access(0, (bases, SUMS, scratch + p.scratch.sums))
    return Share(thread, group, thread % p.team.slices, scratch, bases, first, end - first)


@helper
def running(c: Record, own: Share, t: int) -> int:
    """How many of this thread's sequences have a step t. Step −1 is the initial states."""
    if not 0 <= t < c.job.steps:
        return own.sequences if t < 0 else 0
    in_step = item(c.job.starts, t + 1) - item(c.job.starts, t)
    return max(0, min(own.sequences, in_step - own.first_sequence))


@helper
def span(p: Record, c: Record, own: Share, chunk: Chunk, t: int) -> tuple[int, int]:
    """The steps from t whose rows follow each other in every array: their end, and their rows."""
    if p.team.groups == 1 and running(c, own, t - 1) == running(c, own, chunk.end - 1):
        return chunk.end, (chunk.end - t) * running(c, own, t)
    return t + 1, running(c, own, t)


@helper
def move_to(p: Record, c: Record, own: Share, chunk: Chunk, t: int, row: int) -> None:
    """Point the areas at step t, which starts at that row of the chunk."""
    record_size = item(p.strides, RECORD)
    record = chunk.record + row * record_size
    carried, turn = own.scratch + p.scratch.carried, p.team.sequences * item(p.strides, INCOMING)
    _access(0, (own.bases, PREVIOUS, record - running(c, own, t - 1) * record_size))
    _access(0, (own.bases, RECORD, record))
    # Without a backward pass, what would be kept for it goes where nothing reads it.
    _access(0, (own.bases, KEPT, record if p.keeps else own.scratch + p.scratch.gathered))
    _access(0, (own.bases, STEPS, own.scratch + p.scratch.steps + row * item(p.strides, STEPS)))
    _access(0, (own.bases, INCOMING, carried + (t & 1) * turn))
    _access(0, (own.bases, OUTGOING, carried + (1 - (t & 1)) * turn))


@helper
def at(p: Record, own: Share, place: Record) -> Matrix:
    """A place's rows at the current step. A missing place has the address 0."""
    if place.area < 0:
        return 0, 0
    return item(own.bases, place.area) + place.offset, item(p.strides, place.area)


@helper
def rows_of(c: Record, own: Share, array: int, first_row: int) -> Matrix:
    """This thread's rows of one of the caller's arrays."""
    stride = item(c.job.strides, array)
    return item(c.addresses, array) + (first_row + own.first_sequence) * stride, stride


@helper
def whole(p: Record, columns: int) -> int:
    return (columns + p.sizes.lanes - 1) & -p.sizes.lanes


@helper
def copy(p: Record, to: Matrix, source: Matrix, rows: int, columns: int, add: bool) -> None:
    call(0, (p.functions.copy, *to, *source, rows, columns, columns, add))


@helper
def pad(p: Record, to: Matrix, source: Matrix, rows: int, columns: int, width: int) -> None:
    """Copy, and fill up to `width` with zeros."""
    call(0, (p.functions.copy, *to, *source, rows, columns, width, 0))


@helper
def signal(c: Record, thread: int, kind: int) -> int:
    """Count one more event of this kind, for the other threads to see."""
    place = thread * THREAD_INTEGERS + kind
    _access(1, (c.threads, place, item(c.threads, place) + 1))
    return item(c.threads, place)


@helper
def wait(p: Record, c: Record, first: int, threads: int, kind: int, events: int) -> None:
    for thread in range(first, first + threads):
        spins = 0
        while _access(1, (c.threads, thread * THREAD_INTEGERS + kind)) < events:
            spins += 1
            if spins > SPINS:
                call(1, (p.functions.yield_core,))


@helper
def meet_group(p: Record, c: Record, own: Share) -> None:
    if p.team.slices > 1:
        wait(p, c, own.thread - own.slice, p.team.slices, MET, signal(c, own.thread, MET))


@emitted
def _fetch_line(builder: ir.IRBuilder, _: int, byte: Value) -> None:
    Vectors(builder, 32).prefetch(builder.inttoptr(byte, I32.as_pointer()))


@helper
def fetch(p: Record, address: int, elements: int) -> None:
    """Start loading a short stretch. The processor foresees long ones itself."""
    start = address * p.sizes.itemsize
    for byte in range(start, start + min(elements * p.sizes.itemsize, MOST_FETCHED), CACHE_LINE):
        _fetch_line(0, (byte,))
