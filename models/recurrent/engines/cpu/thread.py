"""What the two time loops share: a thread's part of the job, and the calls that it can make.

`p` is the plan: every field of `Layout` and `Call`. A matrix is a pair (address, row stride).
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from handgrad.models.recurrent.engines.cpu.jit import emitted, helper
from handgrad.models.recurrent.engines.cpu.plan import Call, Layout
from handgrad.models.recurrent.engines.cpu.vectors import I32, I64, Value

Plan = Any
Matrix = tuple[int, int]
PLAN = numba.from_dtype(np.dtype([(name, np.int64) for name in Layout._fields + Call._fields]))
SIGNAL_GAP = 16  # integers, so that no two threads' signals share a cache line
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


@emitted
def _access(builder: ir.IRBuilder, _: int, integers: Value, place: Value, *new: Value) -> Value:
    """Read an integer, or write one. A thread that sees it also sees all the writer's earlier work."""
    pointer = builder.gep(builder.inttoptr(integers, I64.as_pointer()), [place])
    if new:
        builder.store_atomic(new[0], pointer, "release", 8)
        return None
    return builder.load_atomic(pointer, "acquire", 8)


@helper
def item(integers: int, place: int) -> int:
    return _access(0, (integers, place))


class Share(NamedTuple):
    thread: int
    scratch: int
    first_sequence: int
    sequences: int
    first_unit: int
    units: int
    width: int  # `units`, padded to whole vectors


@helper
def number(p: Plan) -> int:
    """This thread's number, or −1 if it has no work.

    Threads that wait for a missing one would hang, so if OpenMP starts too few, none works.
    """
    needed = p.groups * p.slices
    if needed == 1:
        return 0
    thread = call(1, (p.thread_number,))
    return thread if thread < needed <= call(1, (p.thread_count,)) else -1


@helper
def share(p: Plan, thread: int) -> Share:
    group, first_unit = thread // p.slices, thread % p.slices * p.slice_width
    first, units = item(p.bounds, group), min(p.slice_width, p.hidden - first_unit)
    scratch, sequences = p.scratch + thread * p.scratch_size, item(p.bounds, group + 1) - first
    return Share(thread, scratch, first, sequences, first_unit, units, whole(p, units))


@helper
def whole(p: Plan, columns: int) -> int:
    return (columns + p.lanes - 1) & -p.lanes


@helper
def running(p: Plan, own: Share, t: int) -> int:
    """How many of this thread's sequences have a step t."""
    if t >= p.steps:
        return 0
    return max(
        0, min(own.sequences, item(p.starts, t + 1) - item(p.starts, t) - own.first_sequence)
    )


@helper
def first_row(p: Plan, own: Share, t: int) -> int:
    return item(p.starts, t) + own.first_sequence


@helper
def record(p: Plan, own: Share, t: int) -> int:
    """The record of this thread's first sequence after step t. Step −1 has the initial states."""
    row = p.batch + item(p.starts, t) if p.keep and t >= 0 else ((t + 1) & 1) * p.batch
    return p.records + (row + own.first_sequence) * p.record


@helper
def state_columns(p: Plan, own: Share, state: int) -> tuple[int, int, int]:
    """Where this thread's columns of a state are in a record, how many, and the state's full size."""
    if state == 0 and p.W_hr:
        return p.h_at, p.h_size, p.h_size
    return state * p.field + own.first_unit, own.units, p.hidden


@helper
def gate_row(p: Plan, own: Share, slot: int) -> int:
    """This thread's first row of the weights that feed a slot."""
    return item(p.slot_gates, slot) * p.hidden + own.first_unit


@helper
def meet(p: Plan, own: Share, kind: int, first: int, count: int) -> None:
    """Wait until threads `first` onwards have all come to as many meetings of this kind."""
    meetings = item(p.signals, own.thread * SIGNAL_GAP + kind) + 1
    _access(0, (p.signals, own.thread * SIGNAL_GAP + kind, meetings))
    for other in range(first, first + count):
        spins = 0
        while item(p.signals, other * SIGNAL_GAP + kind) < meetings:
            spins += 1
            if spins > SPINS:
                call(1, (p.yield_core,))


@helper
def meet_group(p: Plan, own: Share) -> None:
    if p.slices > 1:
        meet(p, own, 1, own.thread - own.thread % p.slices, p.slices)


@helper
def finish(p: Plan, own: Share) -> None:
    """Wait for all the threads. The caller sees from this signal that the work was done."""
    meet(p, own, 0, 0, p.groups * p.slices)


@helper
def copy(p: Plan, to: Matrix, source: Matrix, rows: int, columns: int, add: bool) -> None:
    call(0, (p.copy, *to, *source, rows, columns, columns, add))


@helper
def pad(p: Plan, to: Matrix, source: Matrix, rows: int, columns: int, width: int) -> None:
    """Copy, and fill up to `width` with zeros."""
    call(0, (p.copy, *to, *source, rows, columns, width, 0))


@helper
def multiply(
    p: Plan,
    to: Matrix,
    start: Matrix,
    a: Matrix,
    panels: int,
    rows: int,
    columns: int,
    depth: int,
    t: int,
) -> None:
    """to = start + a times weights in panels. Odd steps go backwards, from what is still cached."""
    call(
        0,
        (
            p.product,
            *to,
            *start,
            *a,
            1,
            panels,
            p.panel,
            depth * p.panel,
            rows,
            columns,
            depth,
            t & 1,
        ),
    )


@helper
def load_per_unit(p: Plan, own: Share, to: int) -> None:
    for place in range(p.parameters):
        source = item(p.per_unit, place) + own.first_unit
        pad(p, (to + place * own.width, 0), (source, 0), 1, own.units, own.width)
