"""Backpropagation through time, as one thread runs it. manual.py has the same steps, plainly."""

from handgrad.compiler.cpu.jit import helper
from handgrad.compiler.cpu.panels import lay_out, times
from handgrad.compiler.cpu.plan import BLOCK
from handgrad.compiler.cpu.thread import (
    Matrix,
    Plan,
    Share,
    Weights,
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
    stretch,
    wait_for_all,
    weights,
    whole,
)

X, H_PREV, UNPROJECTED_H = range(3)  # what W_ih, W_hh and W_hr multiply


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
    W_ih, W_hh, W_hr = weights(p, own)
    lay_out(p, own, W_hh, False)
    lay_out(p, own, W_hr, False)
    if p.dx:
        lay_out(p, own, W_ih, False)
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
    _, W_hh, W_hr = weights(p, own)
    if p.W_hr:
        saved = (own.scratch + p.dh_at + chunk_row * p.d_stride, p.d_stride)
        copy(p, saved, dh, rows, whole(p, p.h_size), False)
        times(p, own, (d, p.d_stride), (0, 0), dh, W_hr, rows, t)

    new += unit
    previous = new - running(p, own, t - 1) * p.record
    call(0, (
        p.cell, da, p.a_stride, d + unit, p.d_stride,
        own.scratch + p.constants_at + p.a_stride, previous, new, new + p.kept_at,
        p.record, p.field, rows, own.units,
    ))  # fmt: skip

    dah = (da + p.separate * own.units, p.a_stride)
    if p.slices == 1:
        times(p, own, dh, (0, 0) if p.W_hr else dh, dah, W_hh, rows, t)
    else:  # each slice's gates give a part of every unit's dh_prev
        part = p.dh_at + (t & 1) * p.most_sequences * p.d_stride
        times(p, own, (own.scratch + part, p.d_stride), (0, 0), dah, W_hh, rows, t)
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
    W_ih, W_hh, W_hr = weights(p, own)
    _gather(p, own, X, start, end, top, rows, p.inputs)
    _outer(p, own, gradients, W_ih, (da, p.a_stride), rows, add)
    _gather(p, own, H_PREV, start, end, top, rows, p.h_size)
    dah = (da + p.separate * own.units, p.a_stride)
    _outer(p, own, gradients + p.dW_hh_at, W_hh, dah, rows, add)
    if p.W_hr:
        _gather(p, own, UNPROJECTED_H, start, end, top, rows, p.hidden)
        _outer(p, own, gradients + p.dW_hr_at, W_hr, (own.scratch + p.dh_at, p.d_stride), rows, add)
    sums, columns = (
        own.scratch + p.constants_at,
        whole(p, (p.gates + p.separate + p.parameters) * own.units),
    )
    call(
        0, (p.product, sums, 0, sums, 0, p.one, 0, 0, da, p.a_stride, p.panel, 1, columns, rows, 0)
    )


@helper
def _gather(
    p: Plan, own: Share, what: int, start: int, end: int, new: int, rows: int, size: int
) -> None:
    """Put the chunk's rows of a weight matrix's operand side by side, in blocks of columns."""
    to = own.scratch + p.x_at
    for t in range(end - 1, start - 1, -1):
        count = running(p, own, t)
        new -= count * p.record
        source, stride = new, p.record
        if what == X:
            source, stride = p.x + first_row(p, own, t) * size, size
        elif what == H_PREV:
            source = new - running(p, own, t - 1) * p.record + p.h_at
        for left in range(0, size, BLOCK):
            columns = min(BLOCK, size - left)
            pad(
                p,
                (to + left * rows, BLOCK),
                (source + left, stride),
                count,
                columns,
                whole(p, columns),
            )
        to += count * BLOCK


@helper
def _outer(p: Plan, own: Share, dW: int, W: Weights, d: Matrix, rows: int, add: bool) -> None:
    """dW = dᵀ times the gathered operand.

    Vectors run along d, so that a narrow input wastes nothing. Each block is then transposed.
    """
    tile = own.scratch + p.tile_at
    for left in range(0, W.rows, p.panel):
        across = min(p.panel, W.rows - left)
        for top in range(0, W.size, BLOCK):
            down, operand = min(BLOCK, W.size - top), own.scratch + p.x_at + top * rows
            call(0, (
                p.product, tile, p.panel, 0, 0, operand, 1, BLOCK, d[0] + left, d[1], 0,
                down, whole(p, across), rows, 0,
            ))  # fmt: skip
            lane = 0
            while lane < across:
                row, unbroken = stretch(p, own, W, left + lane)
                to, count = dW + row * W.size + top, min(unbroken, across - lane)
                call(0, (p.transpose, to, W.size, tile + lane, p.panel, down, count, down, add))
                lane += count


@helper
def _input_gradient(p: Plan, own: Share, start: int, end: int, rows: int) -> None:
    """dx = da W_ih over a chunk. Each slice gives a part, and they take turns to add the parts."""
    dx, da = (own.scratch + p.x_at, p.x_stride), (own.scratch + p.a_at, p.a_stride)
    times(p, own, dx, (0, 0), da, weights(p, own)[0], rows, 0)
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
