"""The form in which one kernel runs the whole time loop, with a block for each sequence.

The states never leave the registers, and neither do as many weights as fit. The rest come from the
cache at every step. It needs little shared memory, so it fits every GPU.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from handgrad.compiler.cuda.buffers import Buffers, Location, Memory
from handgrad.compiler.cuda.passes import Form
from handgrad.compiler.cuda.writer import Kernel, Writer, indented, rows_at, tile, warps_for_rows
from handgrad.compiler.graph import Value
from handgrad.compiler.stages import Area, Phase, ProductStage, RowStage, Slot, Stage

# In numbers. Every GPU has 65,536 registers for one block.
LARGEST_TILE = 1 << 14
MOST_HELD = 1 << 15
MOST_WEIGHTS = 1 << 17  # beyond this, reading them for each sequence apart is too slow
HELD_BY_A_WARP = 1 << 11


class Persistent(Form):
    name = "persistent"

    def fits(self, buffers: Buffers) -> bool:
        tiles = [size for _, _, size in _tiles(buffers)]
        return max(tiles, default=0) <= LARGEST_TILE and sum(tiles) <= MOST_WEIGHTS

    def run_loop(self, memory: Memory) -> None:
        buffers = memory.buffers
        if buffers.stages.is_backward:
            memory["outgoing"] = memory["final"].new_empty(memory["final"].shape)
        _launch(loop_kernel(buffers, "traced" in memory), memory)

    def run_outside_loop(self, stage: RowStage, memory: Memory) -> None:
        _launch(outside_kernel(memory.buffers, stage), memory)


def _launch(kernel: Kernel, memory: Memory) -> None:
    for name in kernel.buffers:
        if name.endswith("_T"):
            memory[name] = memory[name.removesuffix("_T")].T.contiguous()
    batch = memory.steps.batch
    kernel.launch(batch, *[memory[name] for name in kernel.buffers], batch)


@lru_cache(maxsize=256)
def loop_kernel(buffers: Buffers, is_traced: bool) -> Kernel:
    writer = _SequenceWriter(buffers)
    writer.add_loop(is_traced)
    weights = min(MOST_HELD, sum(size for _, _, size in _tiles(buffers)))
    return writer.kernel(max(tile(weights // HELD_BY_A_WARP), warps_for_rows(writer.widths)))


@lru_cache(maxsize=256)
def outside_kernel(buffers: Buffers, stage: RowStage) -> Kernel:
    writer = _SequenceWriter(buffers)
    writer.add_stage(stage)
    return writer.kernel(warps_for_rows(writer.widths))


def _pieces(stage: ProductStage, buffers: Buffers) -> dict[Value, int]:
    """The blocks that each have their own rows of the matrix, with the first of those rows."""
    read = [x for rows in buffers.stages.row_stages for x in rows.reads]
    read += [value for value, _ in buffers.stages.results.values()]
    slices = [x for x in read if x.operation == "slice" and x.operands[0] is stage.value]
    return {x: x.detail for x in slices} or {stage.value: 0}


def _joined(stage: ProductStage) -> Iterator[tuple[Value, int]]:
    start = 0
    for piece in stage.value.operands[0].operands:
        yield piece, start
        start += piece.width


def _tiles(buffers: Buffers) -> Iterator[tuple[ProductStage, int, int]]:
    """Each tile of weights in the loop: its stage, its first row, and its size."""
    for stage in buffers.stages.phases[Phase.LOOP]:
        if isinstance(stage, ProductStage):
            pieces = _joined(stage) if stage.is_transposed else _pieces(stage, buffers).items()
            for piece, start in pieces:
                yield stage, start, tile(piece.width) * tile(stage.shape[1])


class _SequenceWriter(Writer):
    """Memory is slow to answer, so each step asks for what the next one will read."""

    def __init__(self, buffers: Buffers) -> None:
        super().__init__(buffers)
        self.opening: list[str] = []  # before the first step
        self.closing: list[str] = []
        self.fetches: dict[Value, str] = {}
        self.next_states: dict[Value, Value] = {}
        self.held = 0

    def read(self, value: Value, slot: Slot) -> None:
        location, width = self.buffers.locate(slot), max(1, value.width)
        if location.rows == "none":
            self.opening.append(f"{value} = {self.loaded(location, width)}")
        else:
            self.fetches[value] = self.loaded(location, width, "next_")

    def write(self, value: Value, slot: Slot) -> None:
        location, width = self.buffers.locate(slot), value.width
        if slot.area in (Area.RECORD, Area.OUTGOING) and slot.whole in self.buffers.stages.carried:
            self.next_states[slot.whole] = value
        if slot.area == Area.SUMS:
            self.opening.append(f"sum_{value} = tl.zeros([{tile(width)}], tl.float32)")
            self.body.append(f"sum_{value} += {value}")
            self.closing.append(self.stored(location, width, f"sum_{value}"))
        elif slot.area not in (Area.STEP, Area.OUTGOING):
            super().write(value, slot)

    def add_loop(self, is_traced: bool) -> None:
        stages = self.buffers.stages
        for state in stages.carried:
            self._start_state(state, is_traced)
        self._add_stages(stages.phases[Phase.LOOP])
        for state in stages.carried:
            if state not in self.next_states:  # it needs no state, and was computed before the loop
                location = self.buffers.locate(Slot(Area.RECORD, state))
                self.body.append(f"new_{state} = {self.loaded(location, state.width)}")
            else:
                self.body.append(f"new_{state} = {self.next_states[state]}")
        self.body += [f"{state} = new_{state}" for state in stages.carried]

    def _start_state(self, state: Value, is_traced: bool) -> None:
        self.known.add(state)
        if not self.buffers.stages.is_backward:
            first = self.buffers.locate(Slot(Area.RECORD, state))._replace(rows="sequence")
            self.opening.append(f"{state} = {self.loaded(first, state.width)}")
            return
        last = self.buffers.locate(Slot(Area.OUTGOING, state))
        self.opening.append(f"{state} = {self.loaded(last._replace(buffer='final'), state.width)}")
        self.closing.append(self.stored(last, state.width, state))
        if is_traced:
            traced = last._replace(buffer="traced", rows="row")
            self.body.append(self.stored(traced, state.width, state))

    def _add_stages(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            if isinstance(stage, RowStage):
                self.add_stage(stage)
            elif stage.is_transposed:
                self._add_transposed(stage)
            else:
                self._add_product(stage)

    def _add_product(self, stage: ProductStage) -> None:
        (x,), (array, row, column) = stage.value.operands, stage.value.detail
        self.need(x, stage.operand)
        stride = self.buffers.shapes.matrices[array][0]
        for piece, start in _pieces(stage, self.buffers).items():
            corner = Location(f"matrix{array}_T", "none", column * stride + row + start, stride)
            self.body.append(f"{piece} = tl.sum({self._terms(x, corner, piece.width)}, 0)")
            self.known.add(piece)
            self.write(piece, stage.to._replace(start=start))

    def _add_transposed(self, stage: ProductStage) -> None:
        y, (array, row, column) = stage.value, stage.value.detail
        stride = self.buffers.shapes.matrices[array][1]
        by_shape: dict[int, list[str]] = {}  # tiles of one shape share one sum across threads
        for piece, start in _joined(stage):
            self.need(piece, stage.operand._replace(start=start))
            corner = Location(f"matrix{array}", "none", (row + start) * stride + column, stride)
            by_shape.setdefault(tile(piece.width), []).append(self._terms(piece, corner, y.width))
        terms = [f"tl.sum({' + '.join(tiles)}, 0)" for tiles in by_shape.values()]
        if stage.start is not None:
            self.need(y.operands[1], stage.start)
            terms.append(str(y.operands[1]))
        self.body.append(f"{y} = {' + '.join(terms)}")
        self.known.add(y)
        self.write(y, stage.to)

    def _terms(self, x: Value, corner: Location, width: int) -> str:
        """x[i] · W[i, j], for the tile W that starts at that corner."""
        self.used[corner.buffer] = None
        self.widths |= {x.width, width}
        i, j = f"u{x.width}[:, None]", f"u{width}[None, :]"
        pointers = f"{corner.buffer} + {corner.column} + {i} * {corner.stride} + {j}"
        W = f"tl.load({pointers}, m{x.width}[:, None] & m{width}[None, :], 0).to(tl.float32)"
        self.held += tile(x.width) * tile(width)
        if self.held <= MOST_HELD:
            self.opening.append(f"W{self.held} = {W}")
            W = f"W{self.held}"
        # NaN in the spare columns must not reach the sum.
        return f"tl.where(m{x.width}, {x}, 0)[:, None] * {W}"

    def kernel(self, warps: int) -> Kernel:
        first, following = "0", "tl.minimum(done + 1, length - 1)"
        if self.buffers.stages.is_backward:
            first, following = "length - 1", "tl.maximum(length - 2 - done, 0)"
        fetch = [f"next_{value} = {load}" for value, load in self.fetches.items()]
        step = [f"{name} = next_{name}" for name in ("previous", "record", "row", *self.fetches)]
        step += [*rows_at(following, "next_"), *fetch, *self.body]
        lines = ["length = tl.load(lengths + sequence)", *self.opening, *rows_at(first, "next_")]
        lines += [*fetch, "for done in range(length):", *indented(step), *self.closing]
        buffers = ("offsets", "lengths", *self.used)
        return Kernel(self.text([*buffers, "batch"], lines), buffers, min(16, warps))
