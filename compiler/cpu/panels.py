"""Products with the weights, which are first laid out in panels so that tiles read them in order.

If a matrix is used often, that happens once. Otherwise it happens piece by piece inside each
product, which needs no room for a copy. On odd `turn`s a product starts from the last panel, which
is still in the cache.
"""

from handgrad.compiler.cpu.jit import helper
from handgrad.compiler.cpu.thread import (
    Matrix,
    Plan,
    Share,
    Weights,
    call,
    pad,
    stretch,
    whole,
)


@helper
def lay_out(p: Plan, own: Share, W: Weights, transposed: bool) -> None:
    if W.held >= W.rows and transposed:
        _as_columns(p, own, W, 0, W.rows)
    elif W.held >= W.rows:
        _as_rows(p, own, W, 0, W.rows)


@helper
def times_transpose(
    p: Plan, own: Share, to: Matrix, start: Matrix, a: Matrix, W: Weights, rows: int, turn: int
) -> None:
    """to = start + a Wᵀ, for the forward pass."""
    for first in range(0, W.rows, W.held):
        count = min(W.held, W.rows - first)
        if W.held < W.rows:
            _as_columns(p, own, W, first, count)
        call(0, (
            p.product, to[0] + first, to[1], start[0] + first, start[1], *a, 1,
            W.panels, p.panel, W.size * p.panel, rows, whole(p, count), W.size, turn & 1,
        ))  # fmt: skip


@helper
def times(
    p: Plan, own: Share, to: Matrix, start: Matrix, a: Matrix, W: Weights, rows: int, turn: int
) -> None:
    """to = start + a W, for the backward pass."""
    for first in range(0, W.rows, W.held):
        count = min(W.held, W.rows - first)
        if W.held < W.rows:
            _as_rows(p, own, W, first, count)
        call(0, (
            p.product, *to, *start, a[0] + first, a[1], 1,
            W.panels, p.panel, count * p.panel, rows, whole(p, W.size), count, turn & 1,
        ))  # fmt: skip
        start = to


@helper
def _as_columns(p: Plan, own: Share, W: Weights, first: int, count: int) -> None:
    done = 0
    while done < count:
        row, unbroken = stretch(p, own, W, first + done)
        panel, lane = divmod(done, p.panel)
        room = p.lanes - lane % p.lanes  # later rows overwrite the zeros that fill the vector
        rows, to = min(room, unbroken, count - done), W.panels + panel * W.size * p.panel + lane
        source = W.source + row * W.size
        call(0, (p.transpose, to, p.panel, source, W.size, rows, W.size, room, 0))
        done += rows


@helper
def _as_rows(p: Plan, own: Share, W: Weights, first: int, count: int) -> None:
    done = 0
    while done < count:
        row, unbroken = stretch(p, own, W, first + done)
        rows = min(8, unbroken, count - done)  # a few streams, which the processor can foresee
        for left in range(0, W.size, p.panel):
            to, columns = W.panels + left * count + done * p.panel, min(p.panel, W.size - left)
            source = (W.source + row * W.size + left, W.size)
            pad(p, (to, p.panel), source, rows, columns, whole(p, columns))
        done += rows
