"""The two Triton kernels. Each takes a tile of sequences and units through a range of steps.

With PERSISTENT, a tile has every unit and the range is the whole sequence: W_hh stays on chip, and
the kernel multiplies by it. Without, the range is one step, and `product` holds that product.

`records` is (fields, batch + rows, hidden): the states, then what step_backward reads. The initial
states come first. Step t's previous records start at row offsets[t], and its own at offsets[t + 1].
"""

# mypy: disable-error-code="no-untyped-def, var-annotated, assignment, misc"

import triton
import triton.language as tl

VARYING = ("first", "last", "batch", "plane")  # so a new length or batch size never recompiles


@triton.jit
def _tiles(pointers, gap, mask, COUNT: tl.constexpr):
    """COUNT float32 tiles, `gap` apart. Triton has no lists, so tuples grow by addition."""
    tiles = ()
    for k in tl.static_range(COUNT):
        tiles += (tl.load(pointers + k * gap, mask, 0).to(tl.float32),)
    return tiles


@triton.jit
def _store(pointers, gap, mask, tiles, FIRST: tl.constexpr, COUNT: tl.constexpr):
    for k in tl.static_range(COUNT):
        tl.store(pointers + k * gap, tiles[FIRST + k], mask)


@triton.jit
def _gate_matrices(
    W_hh, hidden, GATES: tl.constexpr, UNITS: tl.constexpr, TRANSPOSED: tl.constexpr
):
    i, j = tl.arange(0, UNITS)[:, None], tl.arange(0, UNITS)[None, :]
    within = j * hidden + i if TRANSPOSED else i * hidden + j
    matrices = ()
    for gate in tl.static_range(GATES):
        matrices += (
            tl.load(W_hh + gate * hidden * hidden + within, (i < hidden) & (j < hidden), 0),
        )
    return matrices


@triton.jit(do_not_specialize=VARYING)
def forward(
    ax, product, W_hh, vectors, records, operand, offsets,
    first, last, batch, hidden, plane: tl.int64,
    STEP: tl.constexpr, GATES: tl.constexpr, STATES: tl.constexpr, FIELDS: tl.constexpr,
    PARAMETERS: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """`vectors` is b_hh and then the per-unit parameters. `operand` gets h for the next product."""
    b = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    u = tl.program_id(1) * UNITS + tl.arange(0, UNITS)[None, :]
    zero, real = tl.zeros((ROWS, UNITS), tl.float32), (b < batch) & (u < hidden)
    b_hh = _tiles(vectors + u, hidden, u < hidden, GATES)
    per_unit = _tiles(vectors + GATES * hidden + u + 0 * b, hidden, real, PARAMETERS)
    if PERSISTENT:
        matrices = _gate_matrices(W_hh, hidden, GATES, UNITS, True)
    row = tl.load(offsets + first) + b
    running = real & (row < tl.load(offsets + first + 1))
    state = _tiles(records + row * hidden + u, plane, running, STATES)

    for t in range(first, last):
        row = tl.load(offsets + t + 1) + b
        running = real & (row < tl.load(offsets + t + 2))
        ah = ()
        for gate in tl.static_range(GATES):
            if PERSISTENT:
                h = state[0].to(W_hh.dtype.element_ty)
                term = tl.dot(h, matrices[gate], input_precision="ieee")
            else:
                term = tl.load(product + (b * GATES + gate) * hidden + u, running, 0).to(tl.float32)
            ah += (term + b_hh[gate],)
        ax_t = _tiles(ax + (row - batch) * GATES * hidden + u, hidden, running, GATES)
        values = STEP(zero, ax_t, ah, state, per_unit)
        _store(records + row * hidden + u, plane, running, values, 0, FIELDS)
        if not PERSISTENT:
            tl.store(operand + b * hidden + u, values[0], running)
        new = ()
        for k in tl.static_range(STATES):
            new += (tl.where(running, values[k], 0),)  # NaN in the padding must not reach a product
        state = new


@triton.jit(do_not_specialize=VARYING)
def backward(
    d_output, product, W_hh, vectors, records, d_state, dax, dah, d_per_unit, incoming, offsets,
    first, last, batch, hidden, plane: tl.int64,
    STEP: tl.constexpr, GATES: tl.constexpr, STATES: tl.constexpr, FIELDS: tl.constexpr,
    PARAMETERS: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, PERSISTENT: tl.constexpr,
):  # fmt: skip
    """Takes `d_state`, (states, batch, hidden), from step last − 1 back to before step `first`.

    `d_output`, `dah` (if it equals `dax`) and `incoming` (shaped like `records`) may be None.
    """
    b = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    u = tl.program_id(1) * UNITS + tl.arange(0, UNITS)[None, :]
    zero, real = tl.zeros((ROWS, UNITS), tl.float32), (b < batch) & (u < hidden)
    per_unit = _tiles(vectors + GATES * hidden + u + 0 * b, hidden, real, PARAMETERS)
    if PERSISTENT:
        matrices = _gate_matrices(W_hh, hidden, GATES, UNITS, False)
    waiting = _tiles(d_state + b * hidden + u, batch * hidden, real, STATES)

    for steps_back in range(last - first):
        t = last - 1 - steps_back
        row = tl.load(offsets + t + 1) + b
        running = real & (row < tl.load(offsets + t + 2))
        dh = waiting[0]
        if d_output is not None:
            dh += tl.load(d_output + (row - batch) * hidden + u, running, 0)
        if not PERSISTENT:
            dh += tl.load(product + b * hidden + u, running, 0).to(tl.float32)
        d = (dh,)
        for k in tl.static_range(1, STATES):
            d += (waiting[k],)
        if incoming is not None:
            _store(incoming + row * hidden + u, plane, running, d, 0, STATES)

        previous = _tiles(records + (tl.load(offsets + t) + b) * hidden + u, plane, running, STATES)
        new = _tiles(records + row * hidden + u, plane, running, FIELDS)
        gradients = STEP(zero, d, previous, new, per_unit)
        in_gates = (row - batch) * GATES * hidden + u
        _store(dax + in_gates, hidden, running, gradients, 0, GATES)
        if dah is not None:
            _store(dah + in_gates, hidden, running, gradients, GATES, GATES)
        in_parameters = (row - batch) * PARAMETERS * hidden + u
        _store(
            d_per_unit + in_parameters, hidden, running, gradients, 2 * GATES + STATES, PARAMETERS
        )

        dh_prev = gradients[2 * GATES]
        if PERSISTENT:
            for gate in tl.static_range(GATES):
                dah_gate = tl.where(running, gradients[GATES + gate], 0).to(W_hh.dtype.element_ty)
                dh_prev += tl.dot(dah_gate, matrices[gate], input_precision="ieee")
        earlier = (tl.where(running, dh_prev, waiting[0]),)
        for k in tl.static_range(1, STATES):
            earlier += (tl.where(running, gradients[2 * GATES + k], waiting[k]),)
        waiting = earlier

    _store(d_state + b * hidden + u, batch * hidden, real, waiting, 0, STATES)
