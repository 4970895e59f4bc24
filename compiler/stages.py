"""The pass that puts a graph's values into stages, in the order in which a back end runs them.

A stage is either one product, or a program that goes once along each example's row. Stages hand
values to each other through memory, and a `Slot` says where.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from handgrad.compiler.graph import PRODUCTS, REDUCTIONS, Value, describe, in_order


class Phase(IntEnum):
    """A product is faster on many rows, so it leaves the time loop if it can."""

    BEFORE = 0  # it needs no state
    LOOP = 1
    AFTER = 2  # no state needs it


class Area(IntEnum):
    """The kinds of memory. All but the last two have a row for each example."""

    PREVIOUS = 0  # the record of one step earlier
    RECORD = 1  # a step's new states, and other values that both passes read
    KEPT = 2  # the rest of the record, which only the backward pass reads
    STEPS = 3  # for many steps, so that another phase can read it: inputs too
    STEP = 4  # for one step of the loop
    INCOMING = 5  # the states' gradients from the next step
    OUTGOING = 6  # the states' gradients for the previous step
    FIXED = 7  # vectors and numbers
    SUMS = 8  # the vectors' gradients: writing here adds to what is there


class Slot(NamedTuple):
    area: Area
    whole: Value  # names the place, and gives its width
    start: int = 0  # for a piece of a product or of a join

    def __repr__(self) -> str:
        return f"{self.area.name.lower()}[{self.whole}{f' + {self.start}' if self.start else ''}]"


@dataclass(eq=False)
class RowStage:
    width: int
    reads: dict[Value, Slot] = field(default_factory=dict)
    values: list[Value] = field(default_factory=list)  # those that it computes, in order
    writes: list[tuple[Value, Slot]] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{value} = {slot}" for value, slot in self.reads.items()]
        lines += map(describe, self.values)
        lines += [f"{slot} = {value}" for value, slot in self.writes]
        return "\n    ".join([f"along rows of {self.width}:", *lines])


@dataclass(eq=False)
class ProductStage:
    value: Value
    operand: Slot
    start: Slot | None  # what the product is added to
    to: Slot

    @property
    def is_transposed(self) -> bool:
        return self.value.operation == "transposed"

    @property
    def shape(self) -> tuple[int, int]:
        """Of the part of the matrix that it uses."""
        widths = self.value.width, self.value.operands[0].width
        return widths[::-1] if self.is_transposed else widths

    def __str__(self) -> str:
        added = f" + {self.start}" if self.start else ""
        return f"{self.to} = {self.value.operation}({self.operand}, {self.value.detail}){added}"


Stage = RowStage | ProductStage


class Stager:
    """Makes the stages of one pass, forward or backward.

    `given` values are in memory already. `carried` maps those that arrive from the neighbouring
    step to the values that are handed on. `stores` says what must be written where, and `results`
    are the values that the back end reads when the stages have run for many steps.
    """

    def __init__(
        self,
        given: Mapping[Value, Slot],
        carried: Mapping[Value, Value],
        stores: Iterable[tuple[Value, Slot]],
        results: Iterable[Value],
    ) -> None:
        self._given, self._stores, results = given, list(stores), list(results)
        everything = in_order([*(value for value, _ in self._stores), *results], given)
        # A value of width 0 belongs to no stage. Each stage that needs it computes it.
        self._values = [x for x in everything if x not in given and x.width > 0]
        self._users: dict[Value, list[Value]] = defaultdict(list)
        for value in self._values:
            for operand in value.operands:
                self._users[operand].append(value)
        self._phase = self._phases(carried)
        self._level: dict[Value, int] = {}  # a stage reads only what lower levels have written
        self._rows: dict[tuple[Phase, int, int], RowStage] = {}  # by phase, level and width
        self._products: dict[Value, ProductStage] = {}
        self._slots: dict[Value, Slot] = {}  # where later stages find a value
        recorded = {value: slot for value, slot in self._stores if slot.area == Area.RECORD}
        self._lasting = self._read_outside_the_loop([x for x in results if x not in recorded])

        for value in self._values:
            self._level[value] = self._earliest_level(value)
        self._postpone()
        for value, slot in self._stores:
            self._store(value, slot)
        for value in self._values:
            self._emit(value)
        self.results = {x: recorded.get(x) or self._find(x, Phase.AFTER) for x in results}

    def stages(self, phase: Phase) -> tuple[Stage, ...]:
        found: list[tuple[int, Stage]] = []
        for (own_phase, level, _), stage in self._rows.items():
            if own_phase == phase:
                found.append((level, stage))
        for value, product in self._products.items():
            if self._phase[value] == phase:
                found.append((self._level[value], product))
        return tuple(stage for _, stage in sorted(found, key=lambda pair: pair[0]))

    def _phases(self, carried: Mapping[Value, Value]) -> dict[Value, Phase]:
        """Element-wise work stays in the loop, where it shares a pass with other such work."""
        needs_state = set(carried)
        for value in self._values:
            if needs_state.intersection(value.operands):
                needs_state.add(value)
        early = [x for x in self._values if x.operation in PRODUCTS and x not in needs_state]
        before = set(in_order(early, self._given))
        feeds_state = set(in_order(carried.values(), self._given))

        phases: dict[Value, Phase] = {}
        for value in self._values:
            phase = Phase.BEFORE if value in before else Phase.LOOP
            if value.operation == "slice":
                phase = phases[value.operands[0]]
            elif any(phases.get(x) == Phase.AFTER for x in value.operands):
                phase = Phase.AFTER
            elif value.operation in PRODUCTS and phase == Phase.LOOP and value not in feeds_state:
                # Only the loop knows which row of the previous step belongs to a row.
                phase = Phase.LOOP if value.operands[0] in carried else Phase.AFTER
            phases[value] = phase
        return phases

    def _read_outside_the_loop(self, results: list[Value]) -> set[Value]:
        read = set(results)
        read.update(value for value, _ in self._stores if self._phase.get(value) != Phase.LOOP)
        for value in self._values:
            if self._phase[value] != Phase.LOOP:
                read.update([value, *value.operands])
        return read | {value.operands[0] for value in read if value.operation == "slice"}

    def _ready(self, value: Value, phase: Phase) -> int:
        """The first level of a phase at which a value can be read from memory."""
        return self._level[value] + 1 if self._phase.get(value) == phase else 0

    def _can_share_stage(self, value: Value, phase: Phase, width: int) -> bool:
        return value.is_element_wise and self._phase.get(value) == phase and value.width == width

    def _level_to_use(self, value: Value, phase: Phase, width: int) -> int:
        """The first level at which a row stage can use a value. Level 0 is left to products."""
        if self._can_share_stage(value, phase, width):
            return self._level[value]
        return max(1, self._ready(value, phase))

    def _earliest_level(self, value: Value) -> int:
        phase = self._phase[value]
        if value.operation == "slice":
            return self._level[value.operands[0]]
        if value.operation in PRODUCTS:
            return max(self._ready(x, phase) for x in value.operands)
        if value.operation == "join":
            return max(self._level_to_use(x, phase, x.width) for x in value.operands)
        return max(self._level_to_use(x, phase, _row_width(value)) for x in value.operands)

    def _postpone(self) -> None:
        """What needs nothing from its own phase is computed where it is used, to save storing."""
        movable: list[Value] = []
        for value in self._values:
            own = [x for x in value.operands if self._phase.get(x) == self._phase[value]]
            if value.is_element_wise and all(x in movable for x in own):
                movable.append(value)
        for value in reversed(movable):
            users = [x for x in self._users[value] if self._phase[x] == self._phase[value]]
            first = min(users, key=self._level.__getitem__, default=None)
            if first and all(_is_in_rows(x) and _row_width(x) == value.width for x in users):
                self._level[value] = self._level[first]

    def _row_stage(self, phase: Phase, level: int, width: int) -> RowStage:
        return self._rows.setdefault((phase, level, width), RowStage(width))

    def _stage_of(self, value: Value) -> RowStage:
        return self._row_stage(self._phase[value], self._level[value], _row_width(value))

    def _emit(self, value: Value) -> None:
        phase = self._phase[value]
        if value.operation in PRODUCTS:
            operand, *start = [self._find(x, phase) for x in value.operands]
            to = self._slots.setdefault(value, self._temporary(value))
            self._products[value] = ProductStage(value, operand, start[0] if start else None, to)
        elif value.operation == "join":
            slot = self._slots[value] = self._temporary(value)
            for piece in value.operands:
                self._write(piece, slot, phase)
                slot = slot._replace(start=slot.start + piece.width)
        elif value.operation != "slice":
            stage = self._stage_of(value)
            for x in value.operands:
                self._bring(x, stage, phase)
            stage.values.append(value)

    def _bring(self, value: Value, stage: RowStage, phase: Phase) -> None:
        """See to it that a stage has a value, by reading it unless it is made there."""
        if value in stage.values or value in stage.reads:
            return
        if value.width == 0 and value not in self._given:
            for operand in value.operands:
                self._bring(operand, stage, phase)
            stage.values.append(value)
        elif not (value in self._phase and _is_in_rows(value) and self._stage_of(value) is stage):
            stage.reads[value] = self._find(value, phase)

    def _store(self, value: Value, slot: Slot) -> None:
        phase = self._phase.get(value, Phase.LOOP)
        if slot.area == Area.OUTGOING:
            is_free = not self._users[value] and value not in self._slots
            if value.operation in PRODUCTS and phase == Phase.LOOP and is_free:
                self._slots[value] = slot
                return
            phase = Phase.LOOP
        elif slot.area == Area.RECORD and value in self._phase and _is_in_rows(value):
            self._slots.setdefault(value, slot)
        self._write(value, slot, phase)

    def _write(self, value: Value, slot: Slot, phase: Phase) -> None:
        if self._phase.get(value) == phase and _is_in_rows(value):
            stage = self._stage_of(value)
        else:  # it is only copied
            stage = self._row_stage(phase, max(1, self._ready(value, phase)), value.width)
            self._bring(value, stage, phase)
        stage.writes.append((value, slot))

    def _temporary(self, value: Value) -> Slot:
        return Slot(Area.STEPS if value in self._lasting else Area.STEP, value)

    def _find(self, value: Value, reader: Phase) -> Slot:
        """Where a stage of the phase `reader` finds a value. It is written there if need be."""
        if value in self._given:
            slot = self._given[value]
            if reader != Phase.AFTER or slot.area != Area.INCOMING:
                return slot
        elif value.operation == "slice":
            return self._find(value.operands[0], reader)._replace(start=value.detail)
        if value not in self._slots:
            self._slots[value] = self._temporary(value)
            if value.operation not in PRODUCTS:
                self._write(value, self._slots[value], self._phase.get(value, Phase.LOOP))
        return self._slots[value]


def _is_in_rows(value: Value) -> bool:
    """Whether a row stage computes it."""
    return value.is_element_wise or value.operation in REDUCTIONS


def _row_width(value: Value) -> int:
    return value.operands[0].width if value.operation in REDUCTIONS else value.width
