"""Product stages. The weights are first laid out in panels, so that tiles read them in order.

If a matrix is used often, that happens once. Otherwise it happens piece by piece inside each
product, which needs no room for a copy. On odd `turn`s a product starts from the last panel, which
is still in the cache.
"""

from handgrad.compiler.cpu.jit import helper
from handgrad.compiler.cpu.thread import (
    Matrix,
    Record,
    Share,
    at,
    call,
    copy,
    item,
    meet_group,
    pad,
    whole,
)


@helper
def multiply(p: Record, c: Record, own: Share, product: Record, rows: int, turn: int) -> None:
    to, start = at(p, own, product.to), at(p, own, product.start)
    if not product.is_transposed:
        meet_group(p, c, own)  # the operand has every slice's columns
    if p.team.slices == 1 or not product.is_transposed:
        _multiply(p, c, own, product, to, start, rows, turn)
        return
    # Each slice's rows give a part of every column. Turns alternate between two places for the
    # parts, so that a fast slice does not overwrite what a slow one is still reading.
    parts = own.scratch + product.parts + (turn & 1) * product.parts_size
    _multiply(p, c, own, product, (parts, product.parts_stride), (0, 0), rows, turn)
    meet_group(p, c, own)
    if start[0]:
        copy(p, to, start, rows, product.columns, False)
    for peer in range(p.team.slices):
        part = parts + (peer - own.slice) * p.scratch.size + product.first_column
        copy(p, to, (part, product.parts_stride), rows, product.columns, peer > 0 or start[0] != 0)


@helper
def _multiply(
    p: Record,
    c: Record,
    own: Share,
    product: Record,
    to: Matrix,
    start: Matrix,
    rows: int,
    turn: int,
) -> None:
    """to = a Wᵀ in the forward pass, and to = start + a W in the backward pass."""
    W, panels, panel = product.weights, own.scratch + product.panels, p.sizes.panel
    a, a_stride = at(p, own, product.operand)
    for first in range(0, max(W.rows, 1), product.held):
        held = min(product.held, W.rows - first)
        if product.held < W.rows:
            lay_out(p, c, own, product, first, held)
        if product.is_transposed:
            to_first, a_first, columns, depth = to[0], a + first, W.size, held
        else:
            to_first, a_first, columns, depth = to[0] + first, a, held, W.size
        left, right = (a_first, a_stride, 1), (panels, panel, depth * panel)
        sizes = (rows, whole(p, columns), depth)
        call(0, (p.functions.product, to_first, to[1], *start, *left, *right, *sizes, turn & 1))
        if product.is_transposed:
            start = to


@helper
def stretch(W: Record, row: int) -> tuple[int, int]:
    """The offset of a slice's row of W, and how many rows follow from there without a gap."""
    run, within = divmod(row, W.run)
    return W.first + (run * W.gap + within) * W.stride, W.run - within


@helper
def lay_out(p: Record, c: Record, own: Share, product: Record, first: int, rows: int) -> None:
    W, panels, panel = product.weights, own.scratch + product.panels, p.sizes.panel
    done = 0
    while done < rows:
        offset, unbroken = stretch(W, first + done)
        source, most = item(c.addresses, product.array) + offset, min(unbroken, rows - done)
        if product.is_transposed:  # the rows stay rows
            count = min(8, most)  # a few streams, which the processor can foresee
            for left in range(0, W.size, panel):
                to, columns = panels + left * rows + done * panel, min(panel, W.size - left)
                pad(p, (to, panel), (source + left, W.stride), count, columns, whole(p, columns))
        else:  # they become columns, and later ones overwrite the zeros that fill a vector
            room = p.sizes.lanes - done % p.sizes.lanes
            count, to = min(room, most), panels + done // panel * W.size * panel + done % panel
            call(0, (p.functions.transpose, to, panel, source, W.stride, count, W.size, room, 0))
        done += count
