"""Writes row stages as the text of a Triton kernel. One block of threads takes one sequence.

A value is a tile whose length is the next power of two. `u50` numbers the columns of a value of
width 50, and `m50` marks the 50 real ones.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from handgrad.compiler.cuda.buffers import Buffers, Location
from handgrad.compiler.cuda.functions import TEMPLATES, kernel_from
from handgrad.compiler.graph import Value
from handgrad.compiler.stages import Area, RowStage, Slot

_NEUTRAL = {"sum": "0", "max": "float('-inf')"}


def tile(width: int) -> int:
    return 1 << max(0, width - 1).bit_length()


class Kernel(NamedTuple):
    text: str
    buffers: tuple[str, ...]  # its first arguments
    warps: int

    def launch(self, blocks: int, *arguments: Any) -> None:
        kernel_from(self.text)[(blocks,)](*arguments, num_warps=self.warps, num_stages=1)


class Writer:
    """The kernels differ in how they read and write, so subclasses may change that."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self.body: list[str] = []  # one step
        self.known: set[Value] = set()  # the values that are in variables by now
        self.used: dict[str, None] = {}  # the buffers, in order
        self.widths: set[int] = set()

    def pointers(self, location: Location, width: int, prefix: str = "") -> str:
        """With their mask. The row's variable may have a prefix."""
        self.used[location.buffer] = None
        self.widths.add(width)
        row = {"none": "0", "sequence": "sequence"}.get(location.rows, prefix + location.rows)
        return f"{location.buffer} + {row} * {location.stride} + {location.column} + u{width}"

    def loaded(self, location: Location, width: int, prefix: str = "") -> str:
        return f"tl.load({self.pointers(location, width, prefix)}, m{width}, 0).to(tl.float32)"

    def stored(self, location: Location, width: int, value: object) -> str:
        return f"tl.store({self.pointers(location, width)}, {value}, m{width})"

    def read(self, value: Value, slot: Slot) -> None:
        self.body.append(f"{value} = {self.loaded(self.buffers.locate(slot), max(1, value.width))}")

    def write(self, value: Value, slot: Slot) -> None:
        location, width = self.buffers.locate(slot), value.width
        total = f"{self.loaded(location, width)} + {value}" if slot.area == Area.SUMS else value
        self.body.append(self.stored(location, width, total))

    def need(self, value: Value, slot: Slot) -> None:
        if value not in self.known:
            self.read(value, slot)
            self.known.add(value)

    def add_stage(self, stage: RowStage) -> None:
        self.widths.add(stage.width)
        for value, slot in stage.reads.items():
            self.need(value, slot)
        for value in stage.values:
            if value not in self.known:
                self.body.append(f"{value} = {_expression(value)}")
                self.known.add(value)
        for value, slot in stage.writes:
            if self.buffers.is_stored(slot):
                self.write(value, slot)

    def text(self, arguments: Iterable[str], lines: Iterable[str]) -> str:
        columns = []
        for width in sorted(self.widths):
            columns += [f"u{width} = tl.arange(0, {tile(width)})", f"m{width} = u{width} < {width}"]
        everything = ["sequence = tl.program_id(0).to(tl.int64)", *columns, *lines]
        return "\n".join([f"def kernel({', '.join(arguments)}):", *indented(everything), ""])


def _expression(value: Value) -> str:
    if value.operation == "constant":
        return f"tl.full([1], float('{value.detail}'), tl.float32)"
    if value.operation in _NEUTRAL:
        (x,), neutral = value.operands, _NEUTRAL[value.operation]
        return f"tl.{value.operation}(tl.where(m{x.width}, {x}, {neutral}), 0, keep_dims=True)"
    if value.operation == "copy":
        return f"tl.broadcast_to({value.operands[0]}, [{tile(value.width)}])"
    return TEMPLATES[value.operation].format(*value.operands)


def rows_at(t: str, prefix: str = "") -> list[str]:
    """The lines that find this sequence's rows at a step."""
    return [
        f"{prefix}previous = tl.load(offsets + {t}) + sequence",
        f"{prefix}record = tl.load(offsets + {t} + 1) + sequence",
        f"{prefix}row = {prefix}record - batch",
    ]


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def warps_for_rows(widths: Iterable[int]) -> int:
    return min(16, max(1, tile(max(widths)) // 64))
