"""The forward time loop, as one thread runs it. It knows neither the cell nor the dtype."""

from handgrad.models.recurrent.engines.cpu.jit import helper
from handgrad.models.recurrent.engines.cpu.thread import (
    Plan,
    Share,
    call,
    copy,
    finish,
    first_row,
    gate_row,
    item,
    load_per_unit,
    meet_group,
    multiply,
    number,
    pad,
    plan_at,
    record,
    running,
    share,
    state_columns,
    whole,
)  # fmt: skip


def forward(address: int) -> None:
    p = plan_at(address)
    thread = number(p)
    if thread < 0:
        return
    own = share(p, thread)
    _prepare(p, own)
    meet_group(p, own)
    t = 0
    while running(p, own, t):
        end = _input_products(p, own, t)
        a = own.scratch + p.a_at
        while t < end:
            a += _step(p, own, t, a) * p.a_stride
            t += 1
    finish(p, own)


@helper
def _prepare(p: Plan, own: Share) -> None:
    """Lay out this thread's weights and biases, slot by slot, and its initial states."""
    constants, slots = own.scratch + p.constants_at, p.gates + p.separate
    pad(p, (constants, 0), (constants, 0), 1, 0, slots * own.width)
    for gate in range(p.gates):
        column, slot = gate * own.width, gate + p.separate
        x_row, h_row = gate_row(p, own, gate), gate_row(p, own, slot)
        _pack(p, own.scratch + p.W_ih_at, column, p.W_ih + x_row * p.inputs, own.units, p.inputs)
        _pack(p, own.scratch, column, p.W_hh + h_row * p.h_size, own.units, p.h_size)
        if p.b_ih:
            copy(p, (constants + column, 0), (p.b_ih + x_row, 0), 1, own.units, True)
            copy(p, (constants + slot * own.width, 0), (p.b_hh + h_row, 0), 1, own.units, True)
    if p.W_hr:
        _pack(p, own.scratch + p.W_hr_at, 0, p.W_hr, p.h_size, p.hidden)
    load_per_unit(p, own, constants + slots * own.width)
    for state in range(p.states):
        at, columns, size = state_columns(p, own, state)
        initial = item(p.state_in, state) + own.first_sequence * size + own.first_unit
        pad(
            p,
            (record(p, own, -1) + at, p.record),
            (initial, size),
            own.sequences,
            columns,
            whole(p, columns),
        )


@helper
def _pack(p: Plan, panels: int, first_column: int, W: int, rows: int, depth: int) -> None:
    """Make rows of W into columns of the panels, so that a product reads them in order."""
    for row in range(0, rows, p.lanes):
        panel, lane = divmod(first_column + row, p.panel)
        to = panels + panel * depth * p.panel + lane
        call(
            0,
            (
                p.transpose,
                to,
                p.panel,
                W + row * depth,
                depth,
                min(p.lanes, rows - row),
                depth,
                p.lanes,
                0,
            ),
        )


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
    columns = p.gates * own.width
    multiply(
        p,
        (a, p.a_stride),
        (biases, 0),
        (x, p.x_stride),
        own.scratch + p.W_ih_at,
        rows,
        columns,
        p.inputs,
        0,
    )
    if p.separate:  # the slots that only W_hh feeds start from their bias
        copy(
            p, (a + columns, p.a_stride), (biases + columns, 0), rows, p.separate * own.width, False
        )
    return t


@helper
def _step(p: Plan, own: Share, t: int, a: int) -> int:
    """Returns how many rows the step had."""
    rows, previous, new = running(p, own, t), record(p, own, t - 1), record(p, own, t)
    ah = (a + p.separate * own.width, p.a_stride)
    multiply(
        p,
        ah,
        ah,
        (previous + p.h_at, p.record),
        own.scratch,
        rows,
        p.gates * own.width,
        p.h_size,
        t,
    )
    per_unit = own.scratch + p.constants_at + (p.gates + p.separate) * own.width
    unit = own.first_unit
    kept = new + p.kept_at + unit if p.keep else 0
    call(
        0,
        (
            p.cell,
            a,
            p.a_stride,
            per_unit,
            previous + unit,
            new + unit,
            kept,
            p.record,
            p.field,
            rows,
            own.width,
        ),
    )
    if p.W_hr:
        h, W_hr = (new + p.h_at, p.record), own.scratch + p.W_hr_at
        multiply(p, h, (0, 0), (new, p.record), W_hr, rows, whole(p, p.h_size), p.hidden, t)

    at, columns, size = state_columns(p, own, 0)
    copy(
        p,
        (p.output + first_row(p, own, t) * size + unit, size),
        (new + at, p.record),
        rows,
        columns,
        False,
    )
    going_on = running(p, own, t + 1)
    for state in range(p.states if going_on < rows else 0):
        at, columns, size = state_columns(p, own, state)
        final = item(p.state_out, state) + (own.first_sequence + going_on) * size + unit
        copy(
            p,
            (final, size),
            (new + going_on * p.record + at, p.record),
            rows - going_on,
            columns,
            False,
        )
    meet_group(p, own)  # the next step reads every slice's h
    return rows
