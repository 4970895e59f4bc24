"""The forward time loop, as one thread runs it. It knows neither the cell nor the dtype."""

from handgrad.compiler.cpu.jit import helper
from handgrad.compiler.cpu.panels import lay_out, times_transpose
from handgrad.compiler.cpu.thread import (
    Plan,
    Share,
    call,
    copy,
    fetch,
    finish,
    first_row,
    gate_row,
    item,
    load_per_unit,
    meet_group,
    pad,
    plan_at,
    records,
    report,
    roles,
    running,
    share,
    state_columns,
    weights,
    whole,
)


def forward(address: int) -> None:
    p = plan_at(address)
    first, end = roles(p)
    for thread in range(first, end):
        _all_steps(p, share(p, thread))
        finish(p, thread)


@helper
def _all_steps(p: Plan, own: Share) -> None:
    first, last = records(p, own)
    previous, new = first, first + own.sequences * p.record
    _prepare(p, own, previous)
    meet_group(p, own)
    t = 0
    while running(p, own, t):
        start, end = t, _input_products(p, own, t)
        if not p.keep:  # take the half that does not hold the previous states
            new = first if previous >= (first + last) // 2 else (first + last) // 2
        a, chunk_records = own.scratch + p.a_at, new
        for t in range(start, end):
            rows = _step(p, own, t, a, previous, new)
            a, previous, new = a + rows * p.a_stride, new, new + rows * p.record
        _store_results(p, own, start, end, chunk_records)
        t = end


@helper
def _prepare(p: Plan, own: Share, initial_records: int) -> None:
    """Lay out this thread's weights and biases, slot by slot, and its initial states."""
    constants, slots = own.scratch + p.constants_at, p.gates + p.separate
    pad(p, (constants, 0), (constants, 0), 1, 0, slots * own.units + p.lanes)
    for W in weights(p, own):
        lay_out(p, own, W, True)
    for gate in range(p.gates if p.b_ih else 0):
        for slot, b in ((gate, p.b_ih), (gate + p.separate, p.b_hh)):
            to, source = constants + slot * own.units, b + gate_row(p, own, slot)
            copy(p, (to, 0), (source, 0), 1, own.units, True)
    load_per_unit(p, own, constants + slots * own.units)
    for state in range(p.states):
        at, columns, size = state_columns(p, own, state)
        initial = item(p, p.state_in + state) + own.first_sequence * size + own.first_unit
        to = (initial_records + at, p.record)
        pad(p, to, (initial, size), own.sequences, columns, whole(p, columns))


@helper
def _input_products(p: Plan, own: Share, t: int) -> int:
    """a = b + W_ih x for as many steps from t as fill a chunk. Returns the step after them."""
    a, x, biases = own.scratch + p.a_at, own.scratch + p.x_at, own.scratch + p.constants_at
    rows, count = 0, running(p, own, t)
    while count and rows + count <= p.chunk:
        source = p.x + first_row(p, own, t) * p.inputs
        copy(p, (x + rows * p.x_stride, p.x_stride), (source, p.inputs), count, p.inputs, False)
        rows += count
        t += 1
        count = running(p, own, t)
    W_ih, _, _ = weights(p, own)
    times_transpose(p, own, (a, p.a_stride), (biases, 0), (x, p.x_stride), W_ih, rows, 0)
    if p.separate:  # the slots that only W_hh feeds start from their bias
        columns = p.separate * own.units + p.lanes
        copy(p, (a + W_ih.rows, p.a_stride), (biases + W_ih.rows, 0), rows, columns, False)
    return t


@helper
def _step(p: Plan, own: Share, t: int, a: int, previous: int, new: int) -> int:
    """Returns how many rows the step had."""
    rows = running(p, own, t)
    if p.slices == 1:
        fetch(p, p.output + first_row(p, own, t) * p.h_size, rows * p.h_size)
    ah = (a + p.separate * own.units, p.a_stride)
    _, W_hh, W_hr = weights(p, own)
    times_transpose(p, own, ah, ah, (previous + p.h_at, p.record), W_hh, rows, t)
    per_unit = own.scratch + p.constants_at + (p.gates + p.separate) * own.units
    unit = own.first_unit
    kept = new + p.kept_at + unit if p.keep else 0
    call(0, (
        p.cell, a, p.a_stride, per_unit, previous + unit, new + unit, kept,
        p.record, p.field, rows, own.units,
    ))  # fmt: skip
    if p.W_hr:
        times_transpose(p, own, (new + p.h_at, p.record), (0, 0), (new, p.record), W_hr, rows, t)
    meet_group(p, own)  # the next step reads every slice's h
    return rows


@helper
def _store_results(p: Plan, own: Share, start: int, end: int, new: int) -> None:
    """Copy out a chunk's h, and the states of the sequences that end in it."""
    for t in range(start, end):
        rows, going_on = running(p, own, t), running(p, own, t + 1)
        at, columns, size = state_columns(p, own, 0)
        output = p.output + first_row(p, own, t) * size + own.first_unit
        copy(p, (output, size), (new + at, p.record), rows, columns, False)
        for state in range(p.states if going_on < rows else 0):
            at, columns, size = state_columns(p, own, state)
            final = item(p, p.state_out + state) + (own.first_sequence + going_on) * size
            ended = (new + going_on * p.record + at, p.record)
            copy(p, (final + own.first_unit, size), ended, rows - going_on, columns, False)
        report(p, own, t, (new, p.record))
        new += rows * p.record
