"""Writes a pass into the tables that the time loop reads."""

from collections.abc import Iterator
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from handgrad.compiler.cpu import tables
from handgrad.compiler.cpu.layout import Layout, round_up
from handgrad.compiler.cpu.machine import TILE_VECTORS, VECTOR_BITS
from handgrad.compiler.cpu.tables import NONE, Fetch, Place, Transfer, Weights
from handgrad.compiler.cpu.team import Sharing
from handgrad.compiler.graph import Part, Shapes, Value
from handgrad.compiler.schedule import MatrixGradient, Pass
from handgrad.compiler.stages import Area, Phase, ProductStage, RowStage, Slot, Stage

BLOCK = 48  # a matrix's gradient is computed this many columns at a time: whole tiles and vectors
HELD_ROWS = 64  # the size of a piece, where weights are laid out piece by piece


class Numbering(NamedTuple):
    """The number of each group's first array, in the list of the caller's arrays."""

    numbers: int
    inputs: int
    matrices: int
    vectors: int
    states_in: int  # the initial states, or the final states' gradients
    states_out: int
    traced: int
    results: int  # the outputs, or the inputs' gradients
    d_outputs: int


class Planner:
    """`address` is that of the finished Plan, which lives as long as this object."""

    def __init__(
        self,
        stages: Pass,
        shapes: Shapes,
        sharing: Sharing,
        functions: tables.Functions,
        itemsize: int,
        keeps: bool,
    ) -> None:
        self.stages, self.shapes, self.sharing, self.team = stages, shapes, sharing, sharing.team
        self.layout = Layout(stages, itemsize, self.team.slices, keeps)
        self.record_size = self.layout.strides[Area.RECORD]
        self._tables, self._used = tables.Tables(), 0
        lanes = VECTOR_BITS // 8 // itemsize
        self._panel = TILE_VECTORS * lanes

        results = shapes.inputs if stages.is_backward else shapes.outputs
        groups = [[0], shapes.inputs, [0] * len(shapes.matrices), [0] * len(shapes.vectors)]
        groups += [shapes.states, shapes.states, shapes.states, results]
        self.strides = [stride for group in groups for stride in group]  # of all but d_outputs
        self._first = Numbering(*accumulate(map(len, groups), initial=0))

        sizes = [*map(prod, shapes.matrices), *shapes.vectors]
        *self.gradient_starts, self.gradients_size = accumulate(sizes, initial=0)
        self.gradient_views = list(self._gradient_views())
        self.adds = not self._sets_each_gradient_once()
        self._panels = {stage: self._room_for_panels(stage) for stage in stages.products}
        self._parts = {stage: self._take(2 * self._parts_size(stage)) for stage in stages.products}
        self.scratch = self._scratch()
        plan = tables.Plan(
            functions,
            tables.Sizes(itemsize, lanes, self._panel, self.gradients_size),
            self.team,
            self.scratch,
            is_backward=stages.is_backward,
            keeps=keeps,
            adds=self.adds,
            strides=self._tables.add(self.layout.strides.values()),
            work=self._tables.add(self._work(slice) for slice in range(self.team.slices)),
        )
        self.address = self._tables.add([plan])

    def _gradient_views(self) -> Iterator[tuple[tuple[int, ...], tuple[int, ...], int] | None]:
        """Each matrix's and vector's shape, strides and start, or None if it gets no gradient."""
        starts = iter(self.gradient_starts)
        for k, (shape, start) in enumerate(zip(self.shapes.matrices, starts, strict=False)):
            yield (shape, (shape[1], 1), start) if k in self.stages.computed_matrices else None
        for k, (size, start) in enumerate(zip(self.shapes.vectors, starts, strict=True)):
            yield ((size,), (1,), start) if k in self.stages.computed_vectors else None

    def _sets_each_gradient_once(self) -> bool:
        """If not, the gradients must start as zeros."""
        pieces: dict[int, list[tuple[int, int, int, int]]] = {}
        for product, _, _ in self.stages.matrix_gradients:
            array, row, column = product.detail
            edges = row, row + product.width, column, column + product.operands[0].width
            pieces.setdefault(array, []).append(edges)
        for vector in self.stages.vector_gradients:
            array, start = vector.detail
            edges = 0, 1, start, start + vector.width
            pieces.setdefault(len(self.shapes.matrices) + array, []).append(edges)
        shapes = [*self.shapes.matrices, *((1, size) for size in self.shapes.vectors)]
        for array, rectangles in pieces.items():
            rows = sorted({0, shapes[array][0], *(edge for r in rectangles for edge in r[:2])})
            columns = sorted({0, shapes[array][1], *(edge for r in rectangles for edge in r[2:])})
            covered = np.zeros((len(rows) - 1, len(columns) - 1))
            for top, bottom, left, right in rectangles:
                down = slice(rows.index(top), rows.index(bottom))
                covered[down, columns.index(left) : columns.index(right)] += 1
            if (covered != 1).any():
                return False
        return True

    # A thread's own memory

    def _take(self, size: int) -> int:
        start, self._used = self._used, self._used + round_up(size, self.layout.line)
        return start

    def _is_in_loop(self, stage: ProductStage) -> bool:
        return stage in self.stages.phases[Phase.LOOP]

    def _room_for_panels(self, stage: ProductStage) -> tuple[int, int]:
        """Where they start, and how many rows they hold."""
        weights = self._weights(stage.value, self._packed(stage), 0)
        held = round_up(weights.rows, self._panel)
        in_loop = self._is_in_loop(stage)
        if not (self.sharing.holds_loop_weights if in_loop else self.sharing.holds_other_weights):
            held = min(held, HELD_ROWS)
        size = round_up(weights.size, self._panel) if stage.is_transposed else weights.size
        return self._take(held * size), held

    def _parts_size(self, stage: ProductStage) -> int:
        if self.team.slices == 1 or not stage.is_transposed:
            return 0
        rows = self.team.sequences if self._is_in_loop(stage) else self.team.chunk
        return rows * self.layout.stride(stage.value.width)

    def _scratch(self) -> tables.Scratch:
        team, strides, widths = self.team, self.layout.strides, self.layout.widths
        operands = [g.product.operands[0].width for g in self.stages.matrix_gradients]
        gathered = team.chunk * round_up(max(operands, default=0), BLOCK)
        return tables.Scratch(
            steps=self._take(team.chunk * strides[Area.STEPS]),
            step=self._take(team.sequences * strides[Area.STEP]),
            carried=self._take(2 * team.sequences * strides[Area.INCOMING]),
            fixed=self._take(widths[Area.FIXED]),
            sums=self._take(widths[Area.SUMS]),
            sums_size=widths[Area.SUMS],
            gathered=self._take(max(gathered, widths[Area.KEPT])),
            tile=self._take(BLOCK * self._panel),
            size=self._used,
        )

    # One slice's work

    def _work(self, slice: int) -> tables.Work:
        stages, first, add = self.stages, self._first, self._tables.add
        before, loop, after = (
            add(self._stage(stage, slice) for stage in stages.phases[phase]) for phase in Phase
        )
        if stages.is_backward:  # a sequence may start its way back at an odd or an even step
            starts, ends, traced = [Area.INCOMING, Area.OUTGOING], Area.OUTGOING, Area.INCOMING
        else:
            starts, ends, traced = [Area.PREVIOUS], Area.RECORD, Area.RECORD
        rows_in = [self._whole_input(x) for x in stages.leaves("input")]
        rows_in += [self._leaf(first.d_outputs, d, slice) for d in stages.leaves("d_output")]
        rows_out = [
            self._transfer(first.results, part, value.width, slot, slice)
            for part, (value, slot) in stages.results.items()
        ]
        constants = [self._leaf(first.vectors, v, slice) for v in stages.leaves("vector")]
        for number in stages.leaves("number"):
            place = self.layout.whole(Slot(Area.FIXED, number))
            constants.append(Transfer(first.numbers, number.detail, 1, place))
        return tables.Work(
            before,
            loop,
            after,
            products=add(self._product(stage, slice) for stage in stages.products),
            constants=add(constants),
            states_in=add(t for area in starts for t in self._states(first.states_in, area, slice)),
            states_out=add(self._states(first.states_out, ends, slice)),
            rows_in=add(rows_in),
            rows_out=add(rows_out),
            traced=add(self._states(first.traced, traced, slice)),
            fetches=add(dict.fromkeys(self._fetches(rows_in, rows_out))),
            matrix_gradients=add(self._matrix_gradient(g, slice) for g in stages.matrix_gradients),
            vector_gradients=add(self._vector_gradient(v, slice) for v in stages.vector_gradients),
        )

    def _stage(self, stage: Stage, slice: int) -> tables.Stage:
        if not isinstance(stage, RowStage):
            return tables.Stage(self.stages.products.index(stage), 0, 0, 0)
        slots = [*stage.reads.values(), *(slot for _, slot in stage.writes)]
        offsets = self._tables.add(self.layout.own(slot, slice).offset for slot in slots)
        _, width = self.layout.columns(stage.width, slice)
        return tables.Stage(NONE, self.stages.row_stages.index(stage), offsets, width)

    @staticmethod
    def _packed(stage: ProductStage) -> Value:
        """The value that has a column for each row of the matrix."""
        return stage.operand.whole if stage.is_transposed else stage.value

    def _weights(self, product: Value, packed: Value, slice: int) -> Weights:
        array, row, column = product.detail
        size = product.width if product.operation == "transposed" else product.operands[0].width
        stride, gap = self.shapes.matrices[array][1], self.layout.piece(packed)
        first, run = self.layout.columns(gap, slice)
        rows = packed.width // gap * run
        return Weights((row + first) * stride + column, stride, size, rows, run, gap)

    def _product(self, stage: ProductStage, slice: int) -> tables.Product:
        layout, (panels, held) = self.layout, self._panels[stage]
        first_column, columns = layout.columns(stage.value.width, slice)
        return tables.Product(
            array=self._first.matrices + stage.value.detail.array,
            weights=self._weights(stage.value, self._packed(stage), slice),
            panels=panels,
            held=held,
            is_transposed=stage.is_transposed,
            operand=layout.whole(stage.operand),
            start=layout.own(stage.start, slice),
            to=layout.own(stage.to, slice),
            parts=self._parts[stage],
            parts_size=self._parts_size(stage),
            parts_stride=layout.stride(stage.value.width),
            first_column=first_column,
            columns=columns,
        )

    def _transfer(self, group: int, part: Part, width: int, slot: Slot, slice: int) -> Transfer:
        first, columns = self.layout.columns(width, slice)
        return Transfer(
            group + part.array, part.start + first, columns, self.layout.own(slot, slice)
        )

    def _leaf(self, group: int, leaf: Value, slice: int) -> Transfer:
        area = Area.FIXED if leaf.operation == "vector" else Area.STEPS
        return self._transfer(group, leaf.detail, leaf.width, Slot(area, leaf), slice)

    def _whole_input(self, x: Value) -> Transfer:
        """Each slice has its own copy of all columns, since a product reads them all."""
        place = self.layout.whole(Slot(Area.STEPS, x))
        return Transfer(self._first.inputs + x.detail.array, x.detail.start, x.width, place)

    def _states(self, group: int, area: Area, slice: int) -> Iterator[Transfer]:
        for state in self.stages.carried:
            yield self._transfer(group, state.detail, state.width, Slot(area, state), slice)

    def _fetches(self, rows_in: list[Transfer], rows_out: list[Transfer]) -> Iterator[Fetch]:
        yield from (Fetch(transfer.array, True) for transfer in rows_in)
        for gradient in self.stages.matrix_gradients:
            if gradient.x.whole.operation == "input":
                yield Fetch(self._first.inputs + gradient.x.whole.detail.array, False)
        if self.team.slices == 1:  # slices would take each other's cache lines away
            yield from (Fetch(transfer.array, False) for transfer in rows_out)

    def _matrix_gradient(self, gradient: MatrixGradient, slice: int) -> tables.MatrixGradient:
        product, d, x = gradient
        weights = self._weights(product, d.whole, slice)
        weights = weights._replace(first=self.gradient_starts[product.detail.array] + weights.first)
        if x.whole.operation == "input":
            array, place = (
                self._first.inputs + x.whole.detail.array,
                Place(NONE, x.whole.detail.start),
            )
        else:
            array, place = NONE, self.layout.whole(x)
        return tables.MatrixGradient(weights, self.layout.whole(d), array, place)

    def _vector_gradient(self, vector: Value, slice: int) -> tables.VectorGradient:
        array, start = vector.detail
        first, columns = self.layout.columns(vector.width, slice)
        first += self.gradient_starts[len(self.shapes.matrices) + array] + start
        sums = self.layout.own(self.stages.vector_gradients[vector], slice)
        return tables.VectorGradient(first, columns, sums.offset)
