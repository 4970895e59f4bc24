"""The form for large weights: each step is torch's products, with one kernel between each two.

Launching these one by one would take longer than running them. So a few steps are captured as a
CUDA graph, which is then replayed. A graph holds fixed addresses. The products therefore work on
small buffers of their own, and the kernels find all else, and the step's number, in a table. So
one graph serves every call with that batch size, whatever the sequences' lengths.
"""

from functools import lru_cache
from itertools import groupby
from threading import Lock

import torch
from torch import Tensor

from handgrad.compiler.cuda import graphs
from handgrad.compiler.cuda.buffers import Buffers, Location, Memory
from handgrad.compiler.cuda.passes import right_factor
from handgrad.compiler.cuda.persistent import Persistent
from handgrad.compiler.cuda.writer import Kernel, Writer, indented, rows_at, warps_for_rows
from handgrad.compiler.graph import Value
from handgrad.compiler.stages import Area, Phase, ProductStage, RowStage, Slot
from handgrad.devices.transfer import send

GRAPH_STEPS = (16, 2)  # even, because the states' gradients take turns in two buffers
MOST_LOOPS = 64  # freeing a graph can break others, so further ones are not captured
_TRITON_TYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
_BY_SEQUENCE = (Area.STEP, Area.INCOMING, Area.OUTGOING)


class Stepwise(Persistent):
    name = "stepwise"

    def __init__(self) -> None:
        self._loops: dict[tuple[object, ...], _Loop] = {}

    def fits(self, buffers: Buffers) -> bool:
        """The loop's own kernels must fill all that its products read, and take all they give."""
        loop = buffers.stages.phases[Phase.LOOP]
        written = {
            s._replace(start=0) for x in loop if isinstance(x, RowStage) for _, s in x.writes
        }
        results = [stage.to for stage in loop if isinstance(stage, ProductStage)]
        return written.issuperset(_windows(buffers)) and all(
            s.area in _BY_SEQUENCE for s in results
        )

    def run_loop(self, memory: Memory) -> None:
        stream, is_traced = graphs.stream_of(memory.like), "traced" in memory
        key = memory.buffers, memory.steps.batch, memory.dtype, is_traced, stream
        loop = self._loops.get(key) or _Loop(memory)
        if stream is not None and len(self._loops) < MOST_LOOPS and key not in self._loops:
            loop.is_captured, self._loops[key] = True, loop
        loop.run(memory)


def _source(slot: Slot) -> Slot:
    """The slot that is written to fill this one."""
    return slot._replace(area=Area.RECORD) if slot.area == Area.PREVIOUS else slot


@lru_cache(maxsize=256)
def _windows(buffers: Buffers) -> dict[Slot, str]:
    """The slots that products read and that move with the step. Each is written twice."""
    slots = []
    for stage in buffers.stages.phases[Phase.LOOP]:
        if isinstance(stage, ProductStage):
            slots += [slot for slot in (stage.operand, stage.start) if slot]
    moving = [slot for slot in slots if slot.area not in _BY_SEQUENCE]
    return {_source(slot): f"window_{slot.whole}" for slot in moving}


class _StepWriter(Writer):
    def write(self, value: Value, slot: Slot) -> None:
        super().write(value, slot)
        if window := _windows(self.buffers).get(slot._replace(start=0)):
            location = Location(window, "sequence", slot.start, slot.whole.width)
            self.body.append(self.stored(location, value.width, value))

    def start_backward(self, is_traced: bool) -> None:
        """At a sequence's last step, the gradient comes from its final state."""
        for state in self.buffers.stages.carried:
            incoming, width = self.buffers.locate(Slot(Area.INCOMING, state)), state.width
            final = self.loaded(incoming._replace(buffer="final"), width)
            self.body.append(
                f"{state} = tl.where(t == length - 1, {final}, {self.loaded(incoming, width)})"
            )
            self.body.append(self.stored(incoming, width, state))
            if is_traced:
                self.body.append(
                    self.stored(incoming._replace(buffer="traced", rows="row"), width, state)
                )
            self.known.add(state)


@lru_cache(maxsize=256)
def step_of(
    buffers: Buffers, dtype: torch.dtype, is_traced: bool
) -> tuple[list[Kernel | ProductStage], list[str]]:
    """One step's kernels and products, and the buffers whose addresses follow t in the table."""
    is_backward, listed = buffers.stages.is_backward, ["offsets", "lengths"]
    fixed = {name for name, own in buffers.temporaries.items() if own.rows == "sequence"}
    fixed |= {"incoming", "outgoing", *_windows(buffers).values()}
    types = {
        name: _TRITON_TYPES[dtype]
        for name, own in buffers.temporaries.items()
        if own.is_for_product
    }
    types |= dict.fromkeys(listed, "int64")
    step: list[Kernel | ProductStage] = []
    for kind, stages in groupby(buffers.stages.phases[Phase.LOOP], type):
        if kind is ProductStage:
            step += stages  # type: ignore[arg-type]
            continue
        writer = _StepWriter(buffers)
        if is_backward and not step:
            writer.start_backward(is_traced)
        for stage in stages:
            writer.add_stage(stage)  # type: ignore[arg-type]
        moving = ["offsets", "lengths", *(name for name in writer.used if name not in fixed)]
        listed += [name for name in moving if name not in listed]
        lines = [
            f"{name} = tl.load(table + {1 + listed.index(name)})"
            f".to(tl.pointer_type(tl.{types.get(name, 'float32')}))"
            for name in moving
        ]
        lines += [f"t = tl.load(table) {'-' if is_backward else '+'} turn"]
        lines += ["length = tl.load(lengths + sequence)", "if t < length:"]
        lines += indented([*rows_at("t"), *writer.body])
        own = ("table", *(name for name in writer.used if name in fixed))
        text = writer.text([*own, "batch", "turn"], lines)
        step.append(Kernel(text, own, warps_for_rows(writer.widths)))
    return step, listed


class _Loop:
    """The fixed buffers for one batch size, and the graphs that use them."""

    @torch.inference_mode(False)
    def __init__(self, memory: Memory) -> None:
        buffers, like, batch = memory.buffers, memory.like, memory.steps.batch
        self.step, self.listed = step_of(buffers, memory.dtype, "traced" in memory)
        self.products = [stage for stage in self.step if isinstance(stage, ProductStage)]
        self.own = own = Memory(buffers, memory.steps, like.new_empty(0), memory.dtype)
        own["table"] = like.new_zeros(1 + len(self.listed), dtype=torch.int64)
        for name in ("incoming", "outgoing"):
            own[name] = like.new_zeros(batch, buffers.state_starts[-1])
        operands = {_source(stage.operand) for stage in self.products}
        for slot, name in _windows(buffers).items():
            dtype = memory.dtype if slot in operands else like.dtype
            own[name] = like.new_zeros(batch, slot.whole.width, dtype=dtype)
        for name, temporary in buffers.temporaries.items():
            if temporary.rows == "sequence":
                own[name].zero_()
        self.matrices = {s: torch.empty_like(right_factor(s, memory)) for s in self.products}
        self.is_captured = False
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._lock = Lock()

    def run(self, memory: Memory) -> None:
        stages, own = memory.buffers.stages, self.own
        count = memory.steps.count + memory.steps.count % 2  # a step too many does nothing
        table = [count - 1 if stages.is_backward else 0]
        table += [memory[name].data_ptr() for name in self.listed]
        with self._lock:
            own["table"].copy_(send(torch.tensor(table, device="cpu"), own.like.device))
            for stage, W in self.matrices.items():
                W.copy_(right_factor(stage, memory))
                if stage.operand.area == Area.PREVIOUS:
                    first = memory.columns(memory.buffers.locate(stage.operand), len(W))
                    self._tensor(stage.operand).copy_(first[: memory.steps.batch])
            for size in GRAPH_STEPS:
                for _ in range(count // size):
                    self._advance(size)
                count %= size
            if stages.is_backward:
                memory["outgoing"] = own["incoming"].clone()

    def _advance(self, size: int) -> None:
        if not self.is_captured:
            self._steps(size)
        elif size in self._graphs:
            self._graphs[size].replay()
        else:
            self._graphs[size], _ = graphs.capture(lambda: self._steps(size))

    def _steps(self, size: int) -> None:
        own, batch = self.own, self.own.steps.batch
        for turn in range(size):
            for stage in self.step:
                if isinstance(stage, Kernel):
                    stage.launch(batch, *[own[name] for name in stage.buffers], batch, turn)
                else:
                    self._multiply(stage)
            own["incoming"], own["outgoing"] = own["outgoing"], own["incoming"]
        own["table"][:1] += -size if own.buffers.stages.is_backward else size

    def _multiply(self, stage: ProductStage) -> None:
        x, W, to = self._tensor(stage.operand), self.matrices[stage], self._tensor(stage.to)
        if stage.start is not None:
            torch.add(self._tensor(stage.start), x @ W, out=to)
        elif to.dtype == x.dtype:
            torch.mm(x, W, out=to)
        else:
            to.copy_(x @ W)

    def _tensor(self, slot: Slot) -> Tensor:
        if window := _windows(self.own.buffers).get(_source(slot)):
            return self.own[window]
        return self.own.columns(self.own.buffers.locate(slot), slot.whole.width)
