"""Backpropagation through time, as one thread runs it. manual.py has the same steps, plainly."""

from handgrad.models.recurrent.engines.cpu.jit import helper
from handgrad.models.recurrent.engines.cpu.plan import BLOCK
from handgrad.models.recurrent.engines.cpu.thread import (
    Matrix,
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
    multiply,
    pad,
    plan_at,
    records,
    report,
    roles,
    running,
    share,
    state_columns,
    wait_for_all,
    whole,
)  # fmt: skip


def backward(address: int) -> None:
    p = plan_at(address)
    first, end = roles(p)
    for thread in range(first, end):
        _all_steps(p, share(p, thread))
        finish(p, thread)
    for thread in range(first, end):
        wait_for_all(p)
        _add_groups(p, thread)


@helper
def _all_steps(p: Plan, own: Share) -> None:
    _prepare(p, own)
    end = p.steps
    while not running(p, own, end - 1):
        end -= 1
    add = False  # the first chunk sets the weight gradients, and later ones add to them
    _, top = records(p, own)
    while end:
        t, rows = end, 0
        while t and rows + running(p, own, t - 1) <= p.chunk:
            t -= 1
            rows += _step(p, own, t, rows, top - (rows + running(p, own, t)) * p.record)
        _weight_gradients(p, own, t, end, top, rows, add)
        if p.dx:
            _input_gradient(p, own, t, end, rows)
        end, top, add = t, top - rows * p.record, True
    _store_sums(p, own)


@helper
def _prepare(p: Plan, own: Share) -> None:
    """Lay out this thread's weights, and start from the final states' gradients."""
    depth = p.gates * own.units
    for gate in range(p.gates):
        top = gate * own.units * p.panel
        W_hh = (p.W_hh + gate_row(p, own, gate + p.separate) * p.h_size, p.h_size)
        _pack(p, own.scratch + top, depth, W_hh, own.units)
        if p.dx:
            W_ih = (p.W_ih + gate_row(p, own, gate) * p.inputs, p.inputs)
            _pack(p, own.scratch + p.W_ih_at + top, depth, W_ih, own.units)
    if p.W_hr:
        _pack(p, own.scratch + p.W_hr_at, p.h_size, (p.W_hr, p.hidden), p.h_size)
    sums = own.scratch + p.constants_at
    pad(p, (sums, 0), (sums, 0), 1, 0, p.a_stride)
    load_per_unit(p, own, sums + p.a_stride)
    for state in range(p.states):
        at, columns, size = state_columns(p, own, state)
        given = item(p, p.state_in + state)
        d_final = given + own.first_sequence * size + own.first_unit
        pad(
            p,
            (own.scratch + p.d_at + at, p.d_stride),
            (d_final, size),
            own.sequences,
            columns if given else 0,
            whole(p, columns),
        )


@helper
def _pack(p: Plan, panels: int, depth: int, W: Matrix, rows: int) -> None:
    """Cut rows of W into panels, so that a product reads them in order."""
    source, columns = W
    for top in range(0, rows, 16):
        for left in range(0, columns, p.panel):
            to, count = (
                (panels + left * depth + top * p.panel, p.panel),
                min(p.panel, columns - left),
            )
            part = (source + top * columns + left, columns)
            pad(p, to, part, min(16, rows - top), count, whole(p, count))


@helper
def _step(p: Plan, own: Share, t: int, chunk_row: int, new: int) -> int:
    """Take the states' gradients one step back. Returns how many rows the step had."""
    rows, row, unit = running(p, own, t), first_row(p, own, t), own.first_unit
    d, da = own.scratch + p.d_at, own.scratch + p.a_at + chunk_row * p.a_stride
    at, columns, _ = state_columns(p, own, 0)
    dh = (d + at, p.d_stride)
    _fetch_ahead(p, own, t, new)
    if p.output:
        copy(p, dh, (p.output + row * p.output_stride + unit, p.output_stride), rows, columns, True)
    report(p, own, t, (d, p.d_stride))
    h_width = whole(p, p.h_size)
    if p.W_hr:
        copy(
            p,
            (own.scratch + p.dh_at + chunk_row * p.d_stride, p.d_stride),
            dh,
            rows,
            h_width,
            False,
        )
        multiply(
            p, (d, p.d_stride), (0, 0), dh, own.scratch + p.W_hr_at, rows, own.width, p.h_size, t
        )

    new += unit
    previous = new - running(p, own, t - 1) * p.record
    call(0, (
        p.cell, da, p.a_stride, d + unit, p.d_stride,
        own.scratch + p.constants_at + p.a_stride, previous, new, new + p.kept_at,
        p.record, p.field, rows, own.units,
    ))  # fmt: skip

    dah, depth = (da + p.separate * own.units, p.a_stride), p.gates * own.units
    if p.slices == 1:
        multiply(p, dh, (0, 0) if p.W_hr else dh, dah, own.scratch, rows, h_width, depth, t)
    else:  # each slice's gates give a part of every unit's dh_prev
        part = p.dh_at + (t & 1) * p.batch * p.d_stride
        multiply(
            p, (own.scratch + part, p.d_stride), (0, 0), dah, own.scratch, rows, h_width, depth, t
        )
        meet_group(p, own)
        for peer in range(p.slices):
            copy(p, dh, (_peer(p, own, peer) + part + unit, p.d_stride), rows, own.width, True)
    return rows


@helper
def _fetch_ahead(p: Plan, own: Share, t: int, new: int) -> None:
    """What the next steps and the end of the chunk will need."""
    rows, row = running(p, own, t), first_row(p, own, t)
    if p.slices == 1:
        fetch(p, new - 3 * rows * p.record, rows * p.record)
    if p.output:
        fetch(
            p, p.output + first_row(p, own, max(t - 2, 0)) * p.output_stride, rows * p.output_stride
        )
    fetch(p, p.x + row * p.inputs, rows * p.inputs)
    if p.dx and p.slices == 1:
        fetch(p, p.dx + row * p.inputs, rows * p.inputs)


@helper
def _peer(p: Plan, own: Share, place: int) -> int:
    """The scratch space of another slice of this group."""
    return own.scratch + (place - own.thread % p.slices) * p.scratch_size


@helper
def _gradients(p: Plan, group: int) -> int:
    return p.scratch + group * p.slices * p.scratch_size + p.gradients_at if group else p.gradients


@helper
def _weight_gradients(
    p: Plan, own: Share, start: int, end: int, top: int, rows: int, add: bool
) -> None:
    """dW = daᵀ x over a chunk, whose rows run from step end − 1 back to step `start`.

    Its records end at `top`.
    """
    da, gradients = own.scratch + p.a_at, _gradients(p, own.thread // p.slices)
    for which in range(3 if p.W_hr else 2):  # W_ih, W_hh, W_hr
        size = p.inputs if which == 0 else p.h_size if which == 1 else p.hidden
        to, new = own.scratch + p.x_at, top
        for t in range(end - 1, start - 1, -1):
            count = running(p, own, t)
            new -= count * p.record
            source, stride = p.x + first_row(p, own, t) * size, size
            if which:
                previous = new - running(p, own, t - 1) * p.record
                source, stride = previous + p.h_at if which == 1 else new, p.record
            for left in range(0, size, BLOCK):
                copy(
                    p,
                    (to + left * rows, BLOCK),
                    (source + left, stride),
                    count,
                    min(BLOCK, size - left),
                    False,
                )
            to += count * BLOCK
        if which < 2:
            slot, dW = which * p.separate, gradients + which * p.dW_hh_at
            _outer(p, own, (dW, size), (da + slot * own.units, p.a_stride), slot, rows, add)
        else:
            _outer(
                p,
                own,
                (gradients + p.dW_hr_at, size),
                (own.scratch + p.dh_at, p.d_stride),
                -1,
                rows,
                add,
            )
    sums, columns = (
        own.scratch + p.constants_at,
        whole(p, (p.gates + p.separate + p.parameters) * own.units),
    )
    call(
        0, (p.product, sums, 0, sums, 0, p.one, 0, 0, da, p.a_stride, p.panel, 1, columns, rows, 0)
    )


@helper
def _outer(
    p: Plan, own: Share, dW: Matrix, d: Matrix, first_slot: int, rows: int, add: bool
) -> None:
    """dW = dᵀ times the gathered operand. `d` holds gates from `first_slot`, or else (−1) a dh.

    Vectors run along d, so that a narrow input wastes nothing. Each block is then transposed.
    """
    to, size = dW
    tile, gated = own.scratch + p.tile_at, first_slot >= 0
    units = own.units if gated else p.h_size
    columns = p.gates * units if gated else units
    for left in range(0, columns, p.panel):
        across = min(p.panel, columns - left)
        for top in range(0, size, BLOCK):
            down, operand = min(BLOCK, size - top), own.scratch + p.x_at + top * rows
            call(0, (
                p.product, tile, p.panel, 0, 0, operand, 1, BLOCK, d[0] + left, d[1], 0,
                down, whole(p, across), rows, 0,
            ))  # fmt: skip
            lane = 0
            while lane < across:
                gate, unit = divmod(left + lane, units)
                row = unit + (gate_row(p, own, first_slot + gate) if gated else 0)
                there, count = to + row * size + top, min(units - unit, across - lane)
                call(0, (p.transpose, there, size, tile + lane, p.panel, down, count, down, add))
                lane += count


@helper
def _input_gradient(p: Plan, own: Share, start: int, end: int, rows: int) -> None:
    """dx = da W_ih over a chunk. Each slice gives a part, and they take turns to add the parts."""
    dx, da = (own.scratch + p.x_at, p.x_stride), (own.scratch + p.a_at, p.a_stride)
    multiply(
        p, dx, (0, 0), da, own.scratch + p.W_ih_at, rows, whole(p, p.inputs), p.gates * own.units, 0
    )
    meet_group(p, own)
    at = p.x_at
    for t in range(end - 1, start - 1, -1):
        count, to = running(p, own, t), (p.dx + first_row(p, own, t) * p.inputs, p.inputs)
        for peer in range(p.slices if t % p.slices == own.thread % p.slices else 0):
            copy(p, to, (_peer(p, own, peer) + at, p.x_stride), count, p.inputs, peer > 0)
        at += count * p.x_stride


@helper
def _store_sums(p: Plan, own: Share) -> None:
    """The gradients of the biases, the per-unit parameters and the initial states."""
    sums, gradients = own.scratch + p.constants_at, _gradients(p, own.thread // p.slices)
    for gate in range(p.gates):
        for slot, at in ((gate, p.db_ih_at), (gate + p.separate, p.db_hh_at)):
            copy(
                p,
                (gradients + at + gate_row(p, own, slot), 0),
                (sums + slot * own.units, 0),
                1,
                own.units,
                False,
            )
    per_unit = (sums + (p.gates + p.separate) * own.units, own.units)
    copy(
        p,
        (gradients + p.d_per_unit_at + own.first_unit, p.hidden),
        per_unit,
        p.parameters,
        own.units,
        False,
    )
    for state in range(p.states):
        at, columns, size = state_columns(p, own, state)
        to = item(p, p.state_out + state) + own.first_sequence * size + own.first_unit
        copy(p, (to, size), (own.scratch + p.d_at + at, p.d_stride), own.sequences, columns, False)


@helper
def _add_groups(p: Plan, thread: int) -> None:
    """Each thread sums its stretch of the weight gradients, in a fixed order."""
    threads = p.groups * p.slices
    start, end = (
        p.gradients_size * thread // threads,
        p.gradients_size * (thread + 1) // threads,
    )
    for group in range(1, p.groups):
        copy(p, (p.gradients + start, 0), (_gradients(p, group) + start, 0), 1, end - start, True)
