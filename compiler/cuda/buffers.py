"""The tensors that hold a pass's slots on a GPU. Each has a name, which kernels use too.

`records` starts with a row for each sequence's initial states. `offsets` lists where each step's
rows start in it, so step t's previous states are at offsets[t], and its own at offsets[t + 1].
"""

from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from handgrad.compiler.graph import PRODUCTS, Shapes
from handgrad.compiler.schedule import Pass
from handgrad.compiler.stages import Area, Slot
from handgrad.compiler.steps import Steps
from handgrad.devices.transfer import send

ALIGNMENT = 16  # elements; products are slower on rows that start elsewhere

Rows = Literal["previous", "record", "row", "sequence", "none"]


class Location(NamedTuple):
    buffer: str
    rows: Rows  # which of its rows belongs to an example at a step
    column: int
    stride: int


class Temporary(NamedTuple):
    rows: Rows
    width: int
    is_for_product: bool  # if so, it has the products' dtype, and not float32


class Buffers:
    def __init__(self, stages: Pass, shapes: Shapes, keeps: bool) -> None:
        self.stages, self.shapes, self.keeps = stages, shapes, keeps
        self.temporaries: dict[str, Temporary] = {}
        self._columns: dict[Slot, int] = {}
        kept = [slot for slot in stages.record if slot.area == Area.KEPT and keeps]
        record = [slot for slot in stages.record if slot.area == Area.RECORD]
        self.record_width = self._side_by_side(record + kept)
        sums = [slot for slot in stages.slots if slot.area == Area.SUMS]
        self.sums_width = self._side_by_side(sums) + ALIGNMENT  # the last column stays zero
        self.state_starts = np.cumsum([0, *shapes.states]).tolist()
        for area, whole, _ in stages.slots:
            if area in (Area.STEPS, Area.STEP) and whole.operation not in ("input", "d_output"):
                rows: Rows = "row" if area == Area.STEPS else "sequence"
                is_for_product = whole.operation in PRODUCTS or whole.operation == "join"
                self.temporaries[f"rows_{whole}"] = Temporary(rows, whole.width, is_for_product)

    def _side_by_side(self, slots: list[Slot]) -> int:
        width = 0
        for slot in slots:
            self._columns[slot] = width
            width += -(-slot.whole.width // ALIGNMENT) * ALIGNMENT
        return width

    def is_stored(self, slot: Slot) -> bool:
        return self.keeps or slot.area != Area.KEPT

    def locate(self, slot: Slot) -> Location:
        area, whole, start = slot
        if area == Area.PREVIOUS:
            return self.locate(Slot(Area.RECORD, whole))._replace(rows="previous")
        if area in (Area.RECORD, Area.KEPT):
            return Location("records", "record", self._columns[slot], self.record_width)
        if area == Area.SUMS:
            return Location("sums", "sequence", self._columns[slot], self.sums_width)
        if area in (Area.INCOMING, Area.OUTGOING):
            column = self.state_starts[whole.detail.array] + whole.detail.start
            return Location(area.name.lower(), "sequence", column, self.state_starts[-1])
        if whole.operation == "number":
            return Location("numbers", "none", whole.detail, 0)
        if whole.operation == "vector":
            return Location(f"vector{whole.detail.array}", "none", whole.detail.start, 0)
        if whole.operation in ("input", "d_output"):
            widths = self.shapes.inputs if whole.operation == "input" else self.shapes.outputs
            array, column = whole.detail
            return Location(f"{whole.operation}{array}", "row", column, widths[array])
        return Location(f"rows_{whole}", self.temporaries[f"rows_{whole}"].rows, start, whole.width)


class Memory(dict[str, Tensor]):
    """One call's buffers, by name."""

    def __init__(self, buffers: Buffers, steps: Steps, like: Tensor, dtype: torch.dtype) -> None:
        self.buffers, self.steps, self.like, self.dtype = buffers, steps, like, dtype

    def __missing__(self, name: str) -> Tensor:
        """A temporary is made when it is first needed. Many never leave the registers."""
        rows, width, is_for_product = self.buffers.temporaries[name]
        count = self.steps.rows if rows == "row" else self.steps.batch
        self[name] = self.like.new_empty(count, width, dtype=self.dtype if is_for_product else None)
        return self[name]

    def columns(self, location: Location, width: int) -> Tensor:
        buffer = self[location.buffer]
        return buffer if width == buffer.shape[-1] else buffer.narrow(-1, location.column, width)

    def all_steps(self, slot: Slot, width: int) -> Tensor:
        """(rows, width)"""
        location, steps = self.buffers.locate(slot), self.steps
        columns = self.columns(location, width)
        if location.rows == "record":
            return columns[steps.batch :]
        if location.rows == "previous" and steps.equal:
            return columns[: steps.rows]
        if location.rows == "previous":
            return steps.previous(columns[steps.batch :], columns[: steps.batch])
        return columns.expand(steps.rows, width) if location.rows == "none" else columns


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def step_tables(steps: Steps, device: torch.device) -> dict[str, Tensor]:
    offsets = np.append(0, steps.batch + steps.starts)
    both = send(torch.from_numpy(np.concatenate([offsets, steps.lengths])), device)
    return {"offsets": both[: len(offsets)], "lengths": both[len(offsets) :]}
