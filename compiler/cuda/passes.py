"""The two passes on a GPU, apart from the time loop itself, which a `Form` runs.

Products over all steps are torch's. They take the request's dtype, which may be half precision.
States and element-wise arithmetic keep the arrays' dtype.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from handgrad.compiler.cuda.buffers import Buffers, Memory, step_tables
from handgrad.compiler.derivatives import Wanted
from handgrad.compiler.request import Arrays, Request, Results
from handgrad.compiler.schedule import Pass
from handgrad.compiler.stages import Area, Phase, ProductStage, RowStage, Slot
from handgrad.devices.transfer import send

_buffers = lru_cache(maxsize=256)(Buffers)


class Form:
    """One way to run the stages. Each subclass is a back end."""

    name: str

    def fits(self, buffers: Buffers) -> bool:
        """Whether this form can run that pass."""
        raise NotImplementedError

    def run_loop(self, memory: Memory) -> None:
        """A backward pass starts from the buffer "final", and leaves its result in "outgoing"."""
        raise NotImplementedError

    def run_outside_loop(self, stage: RowStage, memory: Memory) -> None:
        raise NotImplementedError

    def forward(self, request: Request, arrays: Arrays, keep: bool) -> Results:
        stages, steps = request.schedule.forward, request.steps
        memory = _memory(request, stages, arrays, keep)
        records = memory.like.new_empty(steps.batch + steps.rows, memory.buffers.record_width)
        memory["records"] = records
        blocks: list[list[Tensor]] = [[] for _ in arrays.states]
        for state in stages.carried:
            array, start = state.detail
            location = memory.buffers.locate(Slot(Area.RECORD, state))
            initial, rows = memory.columns(location, state.width).split([steps.batch, steps.rows])
            initial.copy_(_columns(arrays.states[array], start, state.width))
            blocks[array].append(rows)
        self._run(stages, memory)
        states = [pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1) for pieces in blocks]
        outputs = _results(stages, memory, memory.buffers.shapes.outputs)
        return Results(outputs, [steps.last(rows) for rows in states], (records,), states)

    def backward(
        self,
        request: Request,
        arrays: Arrays,
        kept: Sequence[Tensor],
        d_outputs: Sequence[Tensor | None],
        d_final: Sequence[Tensor | None],
        wanted: Wanted,
    ) -> tuple[Arrays, Sequence[Tensor]]:
        stages, steps = request.schedule.backward(wanted), request.steps
        memory = _memory(request, stages, arrays, True)
        like, shapes = memory.like, memory.buffers.shapes
        memory["records"] = kept[0].contiguous()
        for k, (d, width) in enumerate(zip(d_outputs, shapes.outputs, strict=True)):
            memory[f"d_output{k}"] = (
                like.new_zeros(steps.rows, width) if d is None else d.contiguous()
            )
        memory["final"] = like.new_zeros(steps.batch, sum(shapes.states))
        for d, start, width in zip(
            d_final, memory.buffers.state_starts, shapes.states, strict=False
        ):
            if d is not None:
                memory["final"].narrow(1, start, width).copy_(d)
        memory["sums"] = like.new_zeros(steps.batch, memory.buffers.sums_width)
        if request.is_traced:
            memory["traced"] = like.new_empty(steps.rows, sum(shapes.states))
        self._run(stages, memory)
        gradients = Arrays(
            _results(stages, memory, shapes.inputs),
            _matrix_gradients(stages, memory),
            _vector_gradients(memory),
            memory["outgoing"].split(list(shapes.states), 1),
        )
        return gradients, memory["traced"].split(
            list(shapes.states), 1
        ) if request.is_traced else ()

    def _run(self, stages: Pass, memory: Memory) -> None:
        with torch.cuda.device_of(memory.like):
            for phase in Phase:
                if phase == Phase.LOOP:
                    self.run_loop(memory)
                    continue
                for stage in stages.phases[phase]:
                    if isinstance(stage, RowStage):
                        self.run_outside_loop(stage, memory)
                    else:
                        x = memory.all_steps(stage.operand, stage.value.operands[0].width)
                        y = x.to(memory.dtype) @ right_factor(stage, memory)
                        if stage.start is not None:
                            y += memory.all_steps(stage.start, stage.value.width)
                        memory[memory.buffers.locate(stage.to).buffer] = y


def right_factor(stage: ProductStage, memory: Memory) -> Tensor:
    """The matrix that the stage's operand is multiplied by."""
    (array, row, column), (rows, columns) = stage.value.detail, stage.shape
    W = memory[f"matrix{array}"]
    W = W if W.shape == (rows, columns) else W[row : row + rows, column : column + columns]
    return W if stage.is_transposed else W.T


def _columns(x: Tensor, start: int, width: int) -> Tensor:
    return x if width == x.shape[1] else x.narrow(1, start, width)


def _memory(request: Request, stages: Pass, arrays: Arrays, keeps: bool) -> Memory:
    like = arrays.states[0]
    buffers = _buffers(stages, request.schedule.step.shapes, keeps)
    memory = Memory(buffers, request.steps, like, request.dtype)
    memory.update(step_tables(request.steps, like.device))
    memory["numbers"] = numbers_on(request.numbers, like.device, like.dtype)
    for name, group in (("input", arrays.inputs), ("vector", arrays.vectors)):
        memory.update({f"{name}{k}": x.contiguous().resolve_neg() for k, x in enumerate(group)})
    for k, W in enumerate(arrays.matrices):
        memory[f"matrix{k}"] = W.to(request.dtype).contiguous().resolve_neg()
    return memory


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def numbers_on(numbers: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    return send(torch.tensor([*numbers, 0], dtype=dtype, device="cpu"), device)


def _results(stages: Pass, memory: Memory, widths: Sequence[int]) -> list[Any]:
    """The outputs, or the inputs' gradients, in memory that the caller may change."""
    results: list[Any] = [None] * len(widths)
    for (array, start), (value, slot) in stages.results.items():
        rows = memory.all_steps(slot, value.width)
        if value.width == widths[array]:
            is_own = slot.whole.operation == "transposed"
            results[array] = rows.to(memory.like.dtype, copy=not is_own).contiguous()
            continue
        if results[array] is None:
            results[array] = memory.like.new_zeros(memory.steps.rows, widths[array])
        results[array].narrow(1, start, value.width).copy_(rows)
    return results


def _matrix_gradients(stages: Pass, memory: Memory) -> list[Any]:
    shapes = memory.buffers.shapes.matrices
    gradients: list[Any] = [None] * len(shapes)
    for product, d, x in stages.matrix_gradients:
        (array, row, column), rows, columns = (
            product.detail,
            product.width,
            product.operands[0].width,
        )
        dW = memory.all_steps(d, rows).T @ memory.all_steps(x, columns).to(memory.dtype)
        if gradients[array] is None and dW.shape == shapes[array]:
            gradients[array] = dW.to(memory.like.dtype)
            continue
        if gradients[array] is None:
            gradients[array] = memory.like.new_zeros(shapes[array])
        gradients[array][row : row + rows, column : column + columns] += dW
    return gradients


def _vector_gradients(memory: Memory) -> list[Any]:
    buffers, sizes = memory.buffers, memory.buffers.shapes.vectors
    if not buffers.stages.vector_gradients:
        return [None] * len(sizes)
    terms = memory["sums"].sum(0)[_sum_columns(buffers, memory.like.device)]
    gradients = (terms[0] if len(terms) == 1 else terms.sum(0)).split(list(sizes))
    return [d if k in buffers.stages.computed_vectors else None for k, d in enumerate(gradients)]


@lru_cache(maxsize=256)
@torch.inference_mode(False)
def _sum_columns(buffers: Buffers, device: torch.device) -> Tensor:
    """(terms, all vectors' elements): the columns of "sums" that add up to each one's gradient."""
    sizes = buffers.shapes.vectors
    columns: list[list[int]] = [[] for _ in range(sum(sizes))]
    for vector, slot in buffers.stages.vector_gradients.items():
        first, column = (
            sum(sizes[: vector.detail.array]) + vector.detail.start,
            buffers.locate(slot).column,
        )
        for k in range(vector.width):
            columns[first + k].append(column + k)
    zero, most = buffers.sums_width - 1, max(map(len, columns))
    padded = [own + [zero] * (most - len(own)) for own in columns]
    return send(torch.tensor(padded, device="cpu").T, device)
