"""Runs a step's graph through time with torch's own operations, so that autograd can follow it."""

from collections.abc import Callable

import torch
from torch import Tensor

from handgrad.compiler.graph import Step, Value, in_order
from handgrad.compiler.request import Arrays, Request, Results

_OWN: dict[str, Callable[..., Tensor]] = {
    "copy": lambda x: x,
    "less": lambda x, y: (x < y).to(x.dtype),
    "at_most": lambda x, y: (x <= y).to(x.dtype),
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
    "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "sum": lambda x: x.sum(1, keepdim=True),
    "max": lambda x: x.amax(1, keepdim=True),
}


def run(request: Request, arrays: Arrays) -> Results:
    step, steps = request.schedule.step, request.steps
    order, states, outputs = in_order(step.results), list(arrays.states), []
    for inputs in zip(*map(steps.split, arrays.inputs), strict=True):
        rows = len(inputs[0])
        now = arrays._replace(inputs=inputs, states=[state[:rows] for state in states])
        known: dict[Value, Tensor] = {}
        for value in order:
            tensor = _compute(value, [known[x] for x in value.operands], now, request.numbers)
            known[value] = tensor.expand(rows, max(1, value.width))
        outputs.append(_arrays([(part.array, known[y]) for part, y in step.outputs.items()]))
        pairs = zip(_new_states(step, known), states, strict=True)
        states = [torch.cat([new, old[rows:]]) for new, old in pairs]
    return Results([torch.cat(pieces) for pieces in zip(*outputs, strict=True)], states)


def _new_states(step: Step, known: dict[Value, Tensor]) -> list[Tensor]:
    return _arrays([(previous.detail.array, known[new]) for previous, new in step.states.items()])


def _arrays(blocks: list[tuple[int, Tensor]]) -> list[Tensor]:
    """Join the blocks of each array."""
    numbers = dict.fromkeys(number for number, _ in blocks)
    return [torch.cat([block for k, block in blocks if k == number], 1) for number in numbers]


def _compute(
    value: Value, operands: list[Tensor], arrays: Arrays, numbers: tuple[float, ...]
) -> Tensor:
    operation, detail = value.operation, value.detail
    groups = {"input": arrays.inputs, "previous": arrays.states, "vector": arrays.vectors}
    if operation in groups:
        return groups[operation][detail.array].narrow(-1, detail.start, value.width)
    if operation == "number":
        return arrays.states[0].new_full((), numbers[detail])
    if operation == "slice":
        return operands[0].narrow(1, detail, value.width)
    if operation == "product":
        rows = arrays.matrices[detail.array].narrow(0, detail.row, value.width)
        return operands[0] @ rows.narrow(1, detail.column, operands[0].shape[1]).T
    return compute(value, operands, arrays.states[0])


def compute(value: Value, operands: list[Tensor], like: Tensor) -> Tensor:
    """One operation of a row stage."""
    if value.operation == "constant":
        return like.new_full((), float(value.detail))
    return (_OWN.get(value.operation) or getattr(torch, value.operation))(*operands)
