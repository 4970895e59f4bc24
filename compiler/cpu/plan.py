"""How a job is shared among threads, and where everything lies in memory.

Threads form `groups`, which have their own sequences and never wait for one another. In a group,
each of `slices` threads has its own units, so its own part of the weights. They meet every step.
"""

from itertools import accumulate
from typing import NamedTuple

from handgrad.compiler.cpu.machine import CACHE_LINE, TILE_VECTORS, VECTOR_BITS
from handgrad.compiler.program import Programs

BLOCK = 48  # a weight gradient is computed this many columns at a time: whole tiles, whole vectors
SMALL_JOB = 1 << 20  # fewer multiplications than this do not repay waking a second thread
CACHED_WEIGHTS = 600 << 10  # bytes of W_hh that stay in one core's cache beside the rest
LEAST_SLICE = 48 << 10  # with fewer bytes of W_hh each, threads spend the step waiting
LEAST_GROUP = 6  # with fewer sequences each, threads spend the step loading weights
FEW_STEPS = 2  # for no more steps than this, laying out all of W_hh at once gains nothing
HELD_ROWS = 64  # the size of a piece, where weights are laid out piece by piece
SIGNAL_GAP = 16  # integers, so that no two threads' signals share a cache line


class Sizes(NamedTuple):
    inputs: int
    hidden: int
    h_size: int  # less than `hidden` with a projection
    batch: int
    steps: int
    rows: int
    bits: int


class Layout(NamedTuple):
    """Everything that follows from the sizes. Lengths and offsets count elements."""

    inputs: int
    hidden: int
    h_size: int
    batch: int
    gates: int
    separate: int
    states: int
    parameters: int
    itemsize: int
    lanes: int
    panel: int
    groups: int
    slices: int
    alone: int  # whether one thread does every group's work
    slice_width: int
    keep: int  # whether every row has a record, or two chunks' records take turns
    chunk: int  # how many rows share one product with W_ih, or one update of the weight gradients
    most_sequences: int
    hh_held: int  # how many of its rows of W_hh a thread has in panels at a time
    ih_held: int
    # A row's record: its states, its projected h if any, and what step_backward reads.
    field: int
    h_at: int
    kept_at: int
    record: int
    records_size: int
    # Row strides in the scratch space
    a_stride: int
    x_stride: int
    d_stride: int
    # The gradients of all the weights lie end to end, W_ih's first.
    dW_hh_at: int
    db_ih_at: int
    db_hh_at: int
    dW_hr_at: int
    d_per_unit_at: int
    gradients_size: int
    # Each thread's scratch space, which starts with W_hh in panels.
    W_ih_at: int
    W_hr_at: int
    constants_at: int  # forward: the biases and per-unit parameters; backward: those and their sums
    a_at: int  # a chunk's pre-activations, or their gradients
    x_at: int  # a chunk's inputs, or another operand of a weight gradient, or the inputs' gradient
    d_at: int  # the states' gradients
    dh_at: int  # with a projection, a chunk's dh; with slices, two steps' parts of dh_prev
    tile_at: int
    gradients_at: int  # a later group's share of the weight gradients
    scratch_size: int
    # The plan is a Layout, a Call, and then these lists, each from the place given here.
    per_unit: int  # addresses
    state_in: int  # addresses of the initial states, or of the final states' gradients
    state_out: int  # of the final states, or of the initial states' gradients
    traced: int  # for `trace`: of where each state, or its gradient, goes at every step
    slot_gates: int
    bounds: int  # each group's first sequence
    signals: int  # how often each thread has met the others
    plan_size: int


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _team(sizes: Sizes, gates: int, threads: int) -> tuple[int, int]:
    """How many groups and slices."""
    inputs, hidden, h_size, batch, _, rows, bits = sizes
    if rows * gates * hidden * (inputs + h_size) < SMALL_JOB:
        return 1, 1
    if h_size != hidden:  # a projection needs every unit
        return min(threads, batch), 1
    weights = gates * hidden * h_size * bits // 8
    most_slices = max(1, min(threads, weights // LEAST_SLICE))
    slices = min(most_slices, -(-weights // CACHED_WEIGHTS))
    groups = max(1, min(threads // slices, batch // LEAST_GROUP if most_slices > 1 else batch))
    return groups, min(most_slices, threads // groups)


def layout(
    programs: Programs, sizes: Sizes, threads: int, backward: bool, keep: bool, alone: bool
) -> Layout:
    """`keep` is, forward, whether a backward pass follows; backward, whether x needs a gradient."""
    inputs, hidden, h_size, batch, steps, rows, bits = sizes
    gates = len(set(programs.slot_gates))
    states, parameters, slots = len(programs.states), len(programs.parameters), len(programs.slots)
    lanes, line = VECTOR_BITS // bits, CACHE_LINE * 8 // bits
    panel, projected = TILE_VECTORS * lanes, h_size != hidden

    def stride(length: int) -> int:
        """Rows a power of two apart would all compete for the same few places in the cache."""
        length = round_up(length, line)
        return length + line if length % (8 * line) == 0 else length

    groups, slices = _team(sizes, gates, threads)
    slices = 1 if alone else slices
    field = round_up(hidden, line)
    width = round_up(-(-hidden // slices), line)
    slices = -(-hidden // width)
    large = gates * width * (inputs + h_size) * bits // 8 > CACHED_WEIGHTS
    sequences = -(-batch // groups) if rows == steps * batch else batch  # in a group, at most
    # Large weights come from memory for every chunk, so they need more rows to repay that.
    chunk = min((512 if backward else 256) if large else 96, max(rows // groups // 4, 24), rows)
    chunk = max(chunk // sequences, 1) * sequences

    own_rows = round_up(gates * width, panel)
    hh_held = own_rows if steps > FEW_STEPS else min(own_rows, HELD_ROWS)
    ih_held = min(own_rows, HELD_ROWS) if large or chunk == rows else own_rows
    a_stride, x_stride = stride((slots + parameters) * width + lanes), stride(inputs)
    d_stride = stride((states + projected) * field)
    record = stride((states + projected + len(programs.kept) * (keep or backward)) * field)

    record_rows = batch + rows if keep or backward else groups * 2 * chunk
    biases = gates * hidden
    gradient_sizes = [biases * inputs, biases * h_size, biases, biases, projected * h_size * hidden]
    gradients = list(accumulate([*gradient_sizes, parameters * hidden]))
    if backward:
        areas = [
            hh_held * round_up(h_size, panel),
            ih_held * round_up(inputs, panel) * keep,
            projected * h_size * round_up(hidden, panel),
            2 * a_stride,
            chunk * a_stride,
            chunk * max(x_stride, round_up(max(inputs, hidden), BLOCK)),
            sequences * d_stride,
            (chunk if projected else 2 * sequences * (slices > 1)) * d_stride,
            BLOCK * panel,
            gradients[-1] * (groups > 1),
        ]
    else:
        areas = [
            hh_held * h_size,
            ih_held * inputs,
            projected * hidden * round_up(h_size, panel),
            a_stride,
            chunk * a_stride,
            chunk * x_stride,
            *[0] * 4,
        ]
    lists = [len(Layout._fields + Call._fields), parameters, states, states, states, slots]
    lists += [groups + 1 + SIGNAL_GAP, groups * slices * SIGNAL_GAP]
    return Layout._make((
        inputs, hidden, h_size, batch, gates, slots - gates, states, parameters, bits // 8,
        lanes, panel,
        groups, slices, alone or groups * slices == 1, width, keep or backward, chunk,
        sequences, hh_held, ih_held,
        field, projected * states * field, (states + projected) * field,
        record, record * record_rows,
        a_stride, x_stride, d_stride,
        *gradients, *accumulate(round_up(area, line) for area in areas), *accumulate(lists),
    ))  # fmt: skip


class Call(NamedTuple):
    """The addresses for one pass. A tensor's address counts elements, and 0 means there is none."""

    product: int
    copy: int
    transpose: int
    cell: int  # step, or step_backward
    thread_number: int  # functions of OpenMP and of the system
    thread_count: int
    yield_core: int
    one: int  # where the number 1 is
    starts: int  # where each step's first row is listed
    steps: int
    scratch: int
    output: int  # or its gradient
    output_stride: int
    x: int
    W_ih: int
    W_hh: int
    b_ih: int
    b_hh: int
    W_hr: int
    records: int
    dx: int
    gradients: int
