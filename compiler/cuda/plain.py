"""The stages as a Python loop of torch's own operations, and that loop replayed as a CUDA graph.

The loop is what the other forms are checked against. Its replay needs no Triton.
"""

from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from handgrad.compiler.cuda import graphs
from handgrad.compiler.cuda.buffers import Buffers, Memory
from handgrad.compiler.cuda.passes import Form, right_factor
from handgrad.compiler.reference import compute
from handgrad.compiler.stages import Area, Phase, RowStage, Slot, Stage

MOST_REPLAYED = 1 << 30  # bytes of fixed buffers; freeing a graph can break others, so all stay


class Loop(Form):
    name = "loop"

    def fits(self, buffers: Buffers) -> bool:
        return True

    def run_loop(self, memory: Memory) -> None:
        stages, steps = memory.buffers.stages, memory.steps
        if not stages.is_backward:
            for t in range(steps.count):
                _step(stages.phases[Phase.LOOP], memory, t)
            return
        memory["outgoing"] = memory["final"]
        for t in reversed(range(steps.count)):
            # A sequence's row keeps its final state's gradient until its last step comes.
            memory["incoming"], memory["outgoing"] = memory["outgoing"], memory["outgoing"].clone()
            if "traced" in memory:
                start, end = steps.starts[t : t + 2]
                memory["traced"][start:end] = memory["incoming"][: end - start]
            _step(stages.phases[Phase.LOOP], memory, t)

    def run_outside_loop(self, stage: RowStage, memory: Memory) -> None:
        for t in range(memory.steps.count):
            _step([stage], memory, t)


def _step(stages: Sequence[Stage], memory: Memory, t: int) -> None:
    steps = memory.steps
    count, row = int(steps.batch_sizes[t]), int(steps.starts[t])
    previous = steps.batch + int(steps.starts[t - 1]) if t else 0
    first = {"previous": previous, "record": steps.batch + row, "row": row, "sequence": 0}

    def at(slot: Slot, width: int) -> Tensor:
        location = memory.buffers.locate(slot)
        columns = memory.columns(location, max(1, width))
        return (
            columns if location.rows == "none" else columns.narrow(0, first[location.rows], count)
        )

    for stage in stages:
        if not isinstance(stage, RowStage):
            y = at(stage.operand, stage.value.operands[0].width).to(memory.dtype) @ right_factor(
                stage, memory
            )
            if stage.start is not None:
                y = y + at(stage.start, stage.value.width)
            at(stage.to, stage.value.width).copy_(y)
            continue
        known = {x: at(slot, x.width).to(memory.like.dtype) for x, slot in stage.reads.items()}
        for value in stage.values:
            y = compute(value, [known[x] for x in value.operands], memory.like)
            known[value] = y.expand(count, max(1, value.width))
        for value, slot in stage.writes:
            if slot.area == Area.SUMS:
                at(slot, value.width).add_(known[value])
            elif memory.buffers.is_stored(slot):
                at(slot, value.width).copy_(known[value])


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    before: dict[str, Tensor]
    after: dict[str, Tensor]


class Replayed(Loop):
    """A graph fits one length only, so it is made when a length comes for the second time."""

    name = "replayed"

    def __init__(self) -> None:
        self._captured: dict[Hashable, _Captured | None] = {}
        self._bytes, self._lock = 0, Lock()

    def run_loop(self, memory: Memory) -> None:
        steps, stream = memory.steps, graphs.stream_of(memory.like)
        if stream is None or not steps.equal:
            return super().run_loop(memory)
        key = memory.buffers, steps.count, steps.batch, memory.dtype, "traced" in memory
        with self._lock:
            captured = self._find((key, stream), memory, super().run_loop)
            if captured is None:
                return super().run_loop(memory)
            for name, tensor in captured.before.items():
                tensor.copy_(memory[name])
            captured.graph.replay()
            for name, tensor in captured.after.items():
                if name not in memory:
                    memory[name] = tensor.clone()
                elif name in ("sums", "traced") or (name == "records" and "final" not in memory):
                    memory[name].copy_(tensor)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _find(
        self, key: Hashable, memory: Memory, loop: Callable[[Memory], Any]
    ) -> _Captured | None:
        size = sum(tensor.nbytes for tensor in memory.values())
        if key not in self._captured or self._bytes + size > MOST_REPLAYED:
            return self._captured.setdefault(key, None)
        if self._captured[key] is None:
            before = {name: tensor.clone() for name, tensor in memory.items()}

            def work() -> Memory:
                fixed = Memory(memory.buffers, memory.steps, memory.like, memory.dtype)
                fixed.update(before)
                loop(fixed)
                return fixed

            graph, after = graphs.capture(work)
            self._captured[key], self._bytes = (
                _Captured(graph, before, dict(after)),
                self._bytes + size,
            )
        return self._captured[key]
