"""The time loop, as one thread runs it in either direction. It knows neither cell nor dtype.

It takes the steps in chunks that fit in the cache. For each chunk it runs the stages from before
the loop on all rows, then the loop's stages step by step, and then those from after the loop.
"""

from handgrad.compiler.cpu.jit import helper
from handgrad.compiler.cpu.panels import lay_out, multiply
from handgrad.compiler.cpu.tables import (
    call_at,
    fetch_at,
    plan_at,
    product_at,
    stage_at,
    transfer_at,
    work_at,
)
from handgrad.compiler.cpu.thread import (
    FINISHED,
    RECORD,
    Chunk,
    Record,
    Share,
    at,
    call,
    copy,
    count,
    fetch,
    item,
    meet_group,
    move_to,
    pad,
    rows_of,
    running,
    share,
    signal,
    span,
    wait,
    whole,
)
from handgrad.compiler.cpu.weight_gradients import add_chunk, add_groups


def time_loop(address: int) -> None:
    c = call_at(address, 0)
    p = plan_at(c.job.plan, 0)
    threads = p.team.groups * p.team.slices
    first, end = 0, threads
    if not p.team.alone:
        first = call(1, (p.functions.thread_number,))
        # Threads that wait for a missing one would hang, so if OpenMP starts too few, none works.
        end = first + 1 if first < threads <= call(1, (p.functions.thread_count,)) else first
    for thread in range(first, end):
        _all_steps(p, c, share(p, c, thread))
        signal(c, thread, FINISHED)  # the caller, too, sees from this that the work was done
    if p.is_backward:
        for thread in range(first, end):
            wait(p, c, 0, threads, FINISHED, 1)
            add_groups(p, c, thread)


@helper
def _all_steps(p: Record, c: Record, own: Share) -> None:
    work = work_at(p.work, own.slice)
    for k in range(count(work.products)):
        product = product_at(work.products, k)
        if product.held >= product.weights.rows:
            lay_out(p, c, own, product, 0, product.weights.rows)
    chunk = _next_chunk(p, c, own, _empty_chunk(p, c, own))
    move_to(p, c, own, chunk, chunk.start, 0)
    _copy_in(p, c, own, work.constants, 0, 1)
    _copy_in(p, c, own, work.states_in, 0, own.sequences)
    while chunk.rows:
        sums = (own.scratch + p.scratch.sums, 0)
        pad(p, sums, sums, 1, 0, p.scratch.sums_size)
        _run_chunk(p, c, own, work, chunk)
        if p.is_backward:
            add_chunk(p, c, own, work, chunk)
        if not p.keeps:
            _hand_over_states(p, c, own, work, chunk)
        chunk = _next_chunk(p, c, own, chunk)


@helper
def _empty_chunk(p: Record, c: Record, own: Share) -> Chunk:
    """Where this group's pass starts. Its records are its initial states, then step after step.

    Groups lie apart, since cores that write near each other keep taking away each other's lines.
    """
    size = item(p.strides, RECORD)
    if not p.keeps:
        rows_before = own.group * (p.team.sequences + p.team.chunk) + own.sequences
        return Chunk(-1, 0, 0, 0, c.records + rows_before * size)
    rows_before, end = own.first_sequence + own.sequences, 0
    for t in range(c.job.steps):
        rows_before += min(own.first_sequence, item(c.job.starts, t + 1) - item(c.job.starts, t))
        if p.is_backward and running(c, own, t):
            rows_before, end = rows_before + running(c, own, t), t + 1
    return Chunk(-1, end, end, 0, c.records + rows_before * size)


@helper
def _next_chunk(p: Record, c: Record, own: Share, last: Chunk) -> Chunk:
    """As many further steps as fit."""
    rows, size = 0, item(p.strides, RECORD) if p.keeps else 0
    if p.is_backward:
        t = last.start
        while t > 0 and rows + running(c, own, t - 1) <= p.team.chunk:
            t -= 1
            rows += running(c, own, t)
        return Chunk(last.number + 1, t, last.start, rows, last.record - rows * size)
    t = last.end
    while 0 < running(c, own, t) <= p.team.chunk - rows:
        rows += running(c, own, t)
        t += 1
    return Chunk(last.number + 1, last.end, t, rows, last.record + last.rows * size)


@helper
def _run_chunk(p: Record, c: Record, own: Share, work: Record, chunk: Chunk) -> None:
    t, row = chunk.start, 0
    while t < chunk.end:
        move_to(p, c, own, chunk, t, row)
        end, rows = span(p, c, own, chunk, t)
        _copy_in(p, c, own, work.rows_in, item(c.job.starts, t), rows)
        t, row = end, row + rows
    _outside_loop(p, c, own, work, work.before, chunk)
    if p.is_backward:
        for t in range(chunk.end - 1, chunk.start - 1, -1):
            row -= running(c, own, t)
            _step(p, c, own, work, chunk, t, row)
    else:
        row = 0
        for t in range(chunk.start, chunk.end):
            _step(p, c, own, work, chunk, t, row)
            row += running(c, own, t)
    _outside_loop(p, c, own, work, work.after, chunk)
    t, row = chunk.start, 0
    while t < chunk.end:
        move_to(p, c, own, chunk, t, row)
        end, rows = span(p, c, own, chunk, t)
        _copy_out(p, c, own, work.rows_out, item(c.job.starts, t), 0, rows)
        t, row = end, row + rows


@helper
def _step(p: Record, c: Record, own: Share, work: Record, chunk: Chunk, t: int, row: int) -> None:
    rows = running(c, own, t)
    move_to(p, c, own, chunk, t, row)
    _fetch_ahead(p, c, own, work, chunk, t)
    for k in range(count(work.loop)):
        stage = stage_at(work.loop, k)
        if stage.product < 0:
            _along_rows(p, own, stage, rows)
        else:
            multiply(p, c, own, product_at(work.products, stage.product), rows, t)
    _copy_out(p, c, own, work.traced, item(c.job.starts, t), 0, rows)
    going_on = running(c, own, t + 1)
    if p.is_backward:
        going_on = rows if t > 0 else 0
    if going_on < rows:
        _copy_out(p, c, own, work.states_out, 0, going_on, rows)


@helper
def _outside_loop(
    p: Record, c: Record, own: Share, work: Record, stages: int, chunk: Chunk
) -> None:
    for k in range(count(stages)):
        stage, row = stage_at(stages, k), 0
        if stage.product >= 0:
            move_to(p, c, own, chunk, chunk.start, row)
            multiply(p, c, own, product_at(work.products, stage.product), chunk.rows, chunk.number)
            continue
        for t in range(chunk.start, chunk.end):  # a row stage may read the previous states
            move_to(p, c, own, chunk, t, row)
            _along_rows(p, own, stage, running(c, own, t))
            row += running(c, own, t)


@helper
def _along_rows(p: Record, own: Share, stage: Record, rows: int) -> None:
    tables = (stage.offsets, own.bases, p.strides)
    call(0, (p.functions.along_rows, stage.number, *tables, rows, stage.width))


@helper
def _copy_in(p: Record, c: Record, own: Share, transfers: int, first_row: int, rows: int) -> None:
    """From an array that is missing, it copies zeros."""
    for k in range(count(transfers)):
        transfer = transfer_at(transfers, k)
        source, stride = rows_of(c, own, transfer.array, first_row)
        columns = transfer.columns if item(c.addresses, transfer.array) else 0
        to, width = at(p, own, transfer.place), whole(p, transfer.columns)
        pad(p, to, (source + transfer.column, stride), rows, columns, width)


@helper
def _copy_out(
    p: Record, c: Record, own: Share, transfers: int, first_row: int, start: int, end: int
) -> None:
    """Copy the current step's rows from `start` to `end`."""
    for k in range(count(transfers)):
        transfer = transfer_at(transfers, k)
        if item(c.addresses, transfer.array):
            to, to_stride = rows_of(c, own, transfer.array, first_row + start)
            source, stride = at(p, own, transfer.place)
            rows = (source + start * stride, stride)
            copy(p, (to + transfer.column, to_stride), rows, end - start, transfer.columns, False)


@helper
def _hand_over_states(p: Record, c: Record, own: Share, work: Record, chunk: Chunk) -> None:
    """The next chunk reuses this one's records, so the last states move to just before them."""
    meet_group(p, c, own)
    rows, size = running(c, own, chunk.end - 1), item(p.strides, RECORD)
    for k in range(count(work.states_out)):
        state = transfer_at(work.states_out, k)
        to = chunk.record - rows * size + state.place.offset
        copy(p, (to, size), (to + chunk.rows * size, size), rows, state.columns, False)


@helper
def _fetch_ahead(p: Record, c: Record, own: Share, work: Record, chunk: Chunk, t: int) -> None:
    """Start loading what the next steps, the chunk's end and the next chunk will need."""
    rows, onward = running(c, own, t), chunk.end - chunk.start
    onward, steps_ahead = (-onward, -2) if p.is_backward else (onward, 1)
    if p.keeps and p.team.slices == 1:
        size = rows * item(p.strides, RECORD)
        fetch(p, item(own.bases, RECORD) + steps_ahead * size, size)
    for k in range(count(work.fetches)):
        wanted = fetch_at(work.fetches, k)
        step = t + onward if wanted.in_next_chunk else t
        if 0 <= step < c.job.steps and item(c.addresses, wanted.array):
            address, stride = rows_of(c, own, wanted.array, item(c.job.starts, step))
            fetch(p, address, rows * stride)
