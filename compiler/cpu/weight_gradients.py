"""The gradients of the matrices and vectors. Every step used them, so these are sums over rows."""

from handgrad.compiler.cpu.jit import helper
from handgrad.compiler.cpu.panels import stretch
from handgrad.compiler.cpu.plan import BLOCK
from handgrad.compiler.cpu.tables import matrix_gradient_at, vector_gradient_at
from handgrad.compiler.cpu.thread import (
    Chunk,
    Record,
    Share,
    at,
    call,
    copy,
    count,
    item,
    move_to,
    pad,
    rows_of,
    span,
    whole,
)


@helper
def add_chunk(p: Record, c: Record, own: Share, work: Record, chunk: Chunk) -> None:
    gradients = c.shares + (own.group - 1) * p.sizes.gradients if own.group else c.gradients
    add = p.adds != 0 or chunk.number > 0  # otherwise the first chunk sets them
    for k in range(count(work.matrix_gradients)):
        gradient = matrix_gradient_at(work.matrix_gradients, k)
        _gather(p, c, own, chunk, gradient)
        move_to(p, c, own, chunk, chunk.start, 0)
        _outer(p, own, gradient, gradients, chunk.rows, add)
    sums = own.scratch + p.scratch.sums
    for k in range(count(work.vector_gradients)):
        vector = vector_gradient_at(work.vector_gradients, k)
        copy(p, (gradients + vector.first, 0), (sums + vector.sums, 0), 1, vector.columns, add)


@helper
def _gather(p: Record, c: Record, own: Share, chunk: Chunk, gradient: Record) -> None:
    """Put the chunk's rows of a matrix's operand side by side, in blocks of columns."""
    t, row, size = chunk.start, 0, gradient.weights.size
    while t < chunk.end:
        end, rows = span(p, c, own, chunk, t)
        if gradient.array < 0:
            move_to(p, c, own, chunk, t, row)
            source, stride = at(p, own, gradient.x)
        else:
            source, stride = rows_of(c, own, gradient.array, item(c.job.starts, t))
            source += gradient.x.offset
        for left in range(0, size, BLOCK):
            to = own.scratch + p.scratch.gathered + left * chunk.rows + row * BLOCK
            columns = min(BLOCK, size - left)
            pad(p, (to, BLOCK), (source + left, stride), rows, columns, whole(p, columns))
        t, row = end, row + rows


@helper
def _outer(p: Record, own: Share, gradient: Record, gradients: int, rows: int, add: bool) -> None:
    """dW = dᵀ times the gathered operand.

    Vectors run along d, so that a narrow input wastes nothing. Each block is then transposed.
    """
    W, tile, panel = gradient.weights, own.scratch + p.scratch.tile, p.sizes.panel
    d, d_stride = at(p, own, gradient.d)
    for left in range(0, W.rows, panel):
        across = min(panel, W.rows - left)
        for top in range(0, W.size, BLOCK):
            down, x = min(BLOCK, W.size - top), own.scratch + p.scratch.gathered + top * rows
            operands = (tile, panel, 0, 0, x, 1, BLOCK, d + left, d_stride, 0)
            call(0, (p.functions.product, *operands, down, whole(p, across), rows, 0))
            lane = 0
            while lane < across:
                offset, unbroken = stretch(W, left + lane)
                to, lanes = gradients + offset + top, min(unbroken, across - lane)
                sizes = (down, lanes, down)
                call(0, (p.functions.transpose, to, W.stride, tile + lane, panel, *sizes, add))
                lane += lanes


@helper
def add_groups(p: Record, c: Record, thread: int) -> None:
    """Each thread sums its stretch of the groups' gradients, in a fixed order."""
    threads, size = p.team.groups * p.team.slices, p.sizes.gradients
    start, end = size * thread // threads, size * (thread + 1) // threads
    for later in range(p.team.groups - 1):
        copy(
            p, (c.gradients + start, 0), (c.shares + later * size + start, 0), 1, end - start, True
        )
