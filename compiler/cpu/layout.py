"""Where each slot lies in its area, and which of its columns belong to each slice."""

from collections.abc import Iterable

from handgrad.compiler.cpu.machine import CACHE_LINE
from handgrad.compiler.cpu.tables import NONE, Place
from handgrad.compiler.cpu.team import piece_widths
from handgrad.compiler.graph import Value
from handgrad.compiler.schedule import Pass
from handgrad.compiler.stages import Area, Slot


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Layout:
    def __init__(self, stages: Pass, itemsize: int, slices: int, keeps: bool) -> None:
        self.line, self.slices = CACHE_LINE // itemsize, slices
        self._pieces = piece_widths(stages)
        self._offsets: dict[tuple[Area, Value], int] = {}
        self.widths = dict.fromkeys(Area, 0)  # of a row of each area

        shared = [slot for slot in stages.record if slot.area == Area.RECORD]
        self._add(shared)
        self.widths[Area.KEPT] = self.widths[Area.RECORD]
        self._add(slot for slot in stages.record if slot.area == Area.KEPT)
        if stages.is_backward:
            self._add(Slot(Area.INCOMING, state) for state in stages.carried)
        self._add(slot for slot in stages.slots if slot.area in (Area.STEPS, Area.STEP))
        self._add(slot for slot in stages.slots if slot.area in (Area.FIXED, Area.SUMS))

        self.strides = {area: self.stride(width) for area, width in self.widths.items()}
        record = self.strides[Area.KEPT if keeps else Area.RECORD]
        self.strides |= {Area.PREVIOUS: record, Area.RECORD: record, Area.KEPT: record * keeps}
        self.strides |= {Area.OUTGOING: self.strides[Area.INCOMING], Area.FIXED: 0, Area.SUMS: 0}

    def stride(self, width: int) -> int:
        """Rows a power of two apart would all compete for the same few places in the cache."""
        width = round_up(width, self.line)
        return width + self.line if width % (8 * self.line) == 0 else width

    def _add(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if (slot.area, slot.whole) not in self._offsets:
                self._offsets[slot.area, slot.whole] = self.widths[slot.area]
                width = max(1, slot.whole.width)
                if self._is_packed(slot):  # with room for a vector that starts in its last piece
                    piece = self.piece(slot.whole)
                    width = width // piece * self.columns(piece, 0)[1]
                    width += self.line if piece % self.line else 0
                self.widths[slot.area] += round_up(width, self.line)

    def _is_packed(self, slot: Slot) -> bool:
        """A slice keeps only its own columns of a product's pieces, with no gaps between them."""
        return slot.area in (Area.STEPS, Area.STEP) and slot.whole in self._pieces

    def piece(self, whole: Value) -> int:
        return self._pieces[whole] if self.slices > 1 else whole.width

    def columns(self, width: int, slice: int) -> tuple[int, int]:
        """A slice's first column of a value, and how many it has."""
        most = round_up(-(-width // self.slices), self.line)
        first = min(slice * most, width)
        return first, min(most, width - first)

    def whole(self, slot: Slot) -> Place:
        """The place of all a slot's columns."""
        area = {Area.PREVIOUS: Area.RECORD, Area.OUTGOING: Area.INCOMING}.get(slot.area, slot.area)
        return Place(slot.area, self._offsets[area, slot.whole])

    def own(self, slot: Slot | None, slice: int) -> Place:
        """The place of a slice's columns of a slot."""
        if slot is None:
            return Place(NONE, 0)
        area, offset = self.whole(slot)
        if self.slices == 1:
            return Place(area, offset + slot.start)
        if self._is_packed(slot):
            piece = self.piece(slot.whole)
            return Place(area, offset + slot.start // piece * self.columns(piece, slice)[1])
        return Place(area, offset + self.columns(slot.whole.width, slice)[0])
