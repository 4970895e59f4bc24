"""What the two time loops share: a thread's part of the job, and the calls that it can make.

`p` is the plan: every field of `Layout` and `Call`. A matrix is a pair (address, row stride).
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from handgrad.compiler.cpu.jit import emitted, helper
from handgrad.compiler.cpu.machine import CACHE_LINE
from handgrad.compiler.cpu.plan import SIGNAL_GAP, Call, Layout
from handgrad.compiler.cpu.vectors import I32, I64, Value, Vectors

Plan = Any
Matrix = tuple[int, int]
PLAN = numba.from_dtype(np.dtype([(name, np.int64) for name in Layout._fields + Call._fields]))
FINISHED, MET = range(2)  # the kinds of signal
MOST_FETCHED = 16384  # bytes
SPINS = 20_000  # before a waiting thread offers its core to others


@intrinsic
def plan_at(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, given: Any) -> Value:
        return builder.inttoptr(given[0], context.get_value_type(PLAN))

    return PLAN(address), generate


@emitted
def call(builder: ir.IRBuilder, has_result: int, function: Value, *arguments: Value) -> Value:
    kind = ir.FunctionType(I32 if has_result else ir.VoidType(), [I64] * len(arguments))
    result = builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)
    return builder.sext(result, I64) if has_result else None


@intrinsic
def _address_of(_: Any, p: Any) -> Any:
    return numba.int64(p), lambda context, builder, signature, given: builder.ptrtoint(
        given[0], I64
    )


@emitted
def _access(
    builder: ir.IRBuilder, shared: int, integers: Value, place: Value, *new: Value
) -> Value:
    """Read an integer, or write one. Who sees a `shared` one sees its writer's earlier work."""
    pointer = builder.gep(builder.inttoptr(integers, I64.as_pointer()), [place])
    if new:
        builder.store_atomic(new[0], pointer, "release", 8)
        return None
    return builder.load_atomic(pointer, "acquire", 8) if shared else builder.load(pointer)


@helper
def item(p: Plan, place: int) -> int:
    """An entry of one of the plan's lists."""
    return _access(0, (_address_of(p), place))


@helper
def _start(p: Plan, t: int) -> int:
    return _access(0, (p.starts, t))


class Weights(NamedTuple):
    """A weight matrix, and the place where this thread lays out its rows of it in panels."""

    source: int
    size: int  # of a row
    first_slot: int  # the one that its first gate feeds, or −1 for the projection
    rows: int  # this thread's: its units of each gate in turn
    panels: int
    held: int  # how many rows fit there at a time


class Share(NamedTuple):
    thread: int
    scratch: int
    first_sequence: int
    sequences: int
    first_unit: int
    units: int
    width: int  # `units`, padded to whole vectors


@helper
def roles(p: Plan) -> tuple[int, int]:
    """The range of thread numbers whose work this thread does: its own, none, or if alone, all.

    Threads that wait for a missing one would hang, so if OpenMP starts too few, none works.
    """
    needed = p.groups * p.slices
    if p.alone:
        return 0, needed
    thread = call(1, (p.thread_number,))
    return (thread, thread + 1) if thread < needed <= call(1, (p.thread_count,)) else (0, 0)


@helper
def share(p: Plan, thread: int) -> Share:
    group, first_unit = thread // p.slices, thread % p.slices * p.slice_width
    first, units = item(p, p.bounds + group), min(p.slice_width, p.hidden - first_unit)
    scratch, sequences = p.scratch + thread * p.scratch_size, item(p, p.bounds + group + 1) - first
    return Share(thread, scratch, first, sequences, first_unit, units, whole(p, units))


@helper
def whole(p: Plan, columns: int) -> int:
    return (columns + p.lanes - 1) & -p.lanes


@helper
def running(p: Plan, own: Share, t: int) -> int:
    """How many of this thread's sequences have a step t. Step −1 is the initial states."""
    if not 0 <= t < p.steps:
        return own.sequences if t < 0 else 0
    return max(0, min(own.sequences, _start(p, t + 1) - _start(p, t) - own.first_sequence))


@helper
def first_row(p: Plan, own: Share, t: int) -> int:
    return _start(p, t) + own.first_sequence


@helper
def records(p: Plan, own: Share) -> tuple[int, int]:
    """Where this group's records start and end: its initial states, then step after step.

    Groups lie apart, since cores that write near each other keep taking away each other's lines.
    """
    if not p.keep:
        start = p.records + own.thread // p.slices * 2 * p.chunk * p.record
        return start, start + 2 * p.chunk * p.record
    before, rows = own.first_sequence, own.sequences
    for t in range(p.steps):
        before += min(own.first_sequence, _start(p, t + 1) - _start(p, t))
        rows += running(p, own, t)
    return p.records + before * p.record, p.records + (before + rows) * p.record


@helper
def report(p: Plan, own: Share, t: int, states: Matrix) -> None:
    """For `trace`, copy out step t's states, or their gradients."""
    for state in range(p.states if item(p, p.traced) else 0):
        at, columns, size = state_columns(p, own, state)
        to = item(p, p.traced + state) + first_row(p, own, t) * size + own.first_unit
        copy(p, (to, size), (states[0] + at, states[1]), running(p, own, t), columns, False)


@helper
def state_columns(p: Plan, own: Share, state: int) -> tuple[int, int, int]:
    """Where a record has this thread's columns of a state, how many, and the state's size."""
    if state == 0 and p.W_hr:
        return p.h_at, p.h_size, p.h_size
    return state * p.field + own.first_unit, own.units, p.hidden


@helper
def weights(p: Plan, own: Share) -> tuple[Weights, Weights, Weights]:
    """W_ih, W_hh and W_hr."""
    rows, projected = p.gates * own.units, p.h_size if p.W_hr else 0
    return (
        Weights(p.W_ih, p.inputs, numba.int64(0), rows, own.scratch + p.W_ih_at, p.ih_held),
        Weights(p.W_hh, p.h_size, p.separate, rows, own.scratch, p.hh_held),
        Weights(p.W_hr, p.hidden, numba.int64(-1), projected, own.scratch + p.W_hr_at, projected),
    )


@helper
def stretch(p: Plan, own: Share, W: Weights, row: int) -> tuple[int, int]:
    """Which row of W this thread's `row` is, and how many more follow it there without a gap."""
    if W.first_slot < 0:
        return row, W.rows - row
    gate, unit = divmod(row, own.units)
    return gate_row(p, own, W.first_slot + gate) + unit, own.units - unit


@helper
def gate_row(p: Plan, own: Share, slot: int) -> int:
    """This thread's first row of the weights that feed a slot."""
    return item(p, p.slot_gates + slot) * p.hidden + own.first_unit


@helper
def _signal(p: Plan, thread: int, kind: int) -> int:
    """Count one more event of this kind, for the other threads to see."""
    place = p.signals + thread * SIGNAL_GAP + kind
    _access(1, (_address_of(p), place, item(p, place) + 1))
    return item(p, place)


@helper
def _wait(p: Plan, first: int, count: int, kind: int, events: int) -> None:
    for thread in range(first, first + count):
        spins = 0
        while _access(1, (_address_of(p), p.signals + thread * SIGNAL_GAP + kind)) < events:
            spins += 1
            if spins > SPINS:
                call(1, (p.yield_core,))


@helper
def meet_group(p: Plan, own: Share) -> None:
    if p.slices > 1:
        _wait(p, own.thread - own.thread % p.slices, p.slices, MET, _signal(p, own.thread, MET))


@helper
def finish(p: Plan, thread: int) -> None:
    """The caller, too, sees from this signal that the work was done."""
    _signal(p, thread, FINISHED)


@helper
def wait_for_all(p: Plan) -> None:
    _wait(p, 0, p.groups * p.slices, FINISHED, 1)


@emitted
def _fetch_line(builder: ir.IRBuilder, _: int, byte: Value) -> None:
    Vectors(builder, 32).prefetch(builder.inttoptr(byte, I32.as_pointer()))


@helper
def fetch(p: Plan, address: int, count: int) -> None:
    """Start loading a short stretch. The processor foresees long ones itself."""
    start = address * p.itemsize
    for byte in range(start, start + min(count * p.itemsize, MOST_FETCHED), CACHE_LINE):
        _fetch_line(0, (byte,))


@helper
def copy(p: Plan, to: Matrix, source: Matrix, rows: int, columns: int, add: bool) -> None:
    call(0, (p.copy, *to, *source, rows, columns, columns, add))


@helper
def pad(p: Plan, to: Matrix, source: Matrix, rows: int, columns: int, width: int) -> None:
    """Copy, and fill up to `width` with zeros."""
    call(0, (p.copy, *to, *source, rows, columns, width, 0))


@helper
def load_per_unit(p: Plan, own: Share, to: int) -> None:
    for place in range(p.parameters):
        source = item(p, p.per_unit + place) + own.first_unit
        pad(p, (to + place * own.units, 0), (source, 0), 1, own.units, own.width)
