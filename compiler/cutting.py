"""The pass that removes slices and joins, by cutting values into blocks.

If a cell splits a row into four gates, then every value that the row was made from is cut into the
same four blocks, and each operation is done block by block. Afterwards only a product is sliced.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from handgrad.compiler.graph import REDUCTIONS, Graph, Obstacle, Part, Step, Value, in_order

MOST_BLOCKS = 1500  # a larger step takes too long to compile
MOST_STATE_BLOCKS = 16  # narrow blocks waste the processor's vectors

Blocks = dict[int, Value]  # by the column at which each starts


class Overlay(NamedTuple):
    """`part` lies over the columns of `whole` from `start`, so the two are cut alike."""

    part: Value
    whole: Value
    start: int = 0


def cut(step: Step) -> Step:
    values = in_order([*step.states, *step.results])
    cuts = _find_cuts(step, values)
    graph = Graph()
    blocks: dict[Value, Blocks] = {}
    for value in values:
        edges = [0, *sorted(cuts[value]), value.width]
        blocks[value] = {
            start: _block(graph, value, blocks, start, end - start)
            for start, end in pairwise(edges)
        }
    states = {
        block: blocks[new][start]
        for previous, new in step.states.items()
        for start, block in blocks[previous].items()
    }
    outputs = {
        Part(part.array, start): block
        for part, value in step.outputs.items()
        for start, block in blocks[value].items()
    }
    return Step(graph, step.shapes, states, outputs)


def _overlays(value: Value) -> Iterator[Overlay]:
    if value.operation == "slice":
        yield Overlay(value, value.operands[0], value.detail)
    elif value.operation == "join":
        start = 0
        for piece in value.operands:
            yield Overlay(piece, value, start)
            start += piece.width
    elif value.is_element_wise:
        yield from (Overlay(x, value) for x in value.operands if x.width == value.width)


def _find_cuts(step: Step, values: list[Value]) -> dict[Value, set[int]]:
    """The columns at which each value is cut. Cuts spread until every overlay agrees."""
    overlays = [overlay for value in values for overlay in _overlays(value)]
    overlays += [Overlay(previous, new) for previous, new in step.states.items()]
    cuts: dict[Value, set[int]] = defaultdict(set)
    count = -1
    while count != (count := sum(map(len, cuts.values()))):
        most = max(len(cuts[previous]) for previous in step.states)
        if count + len(values) > MOST_BLOCKS or most >= MOST_STATE_BLOCKS:
            raise Obstacle("cuts its values into too many small pieces")
        for part, whole, start in overlays:
            end = start + part.width
            cuts[whole] |= {start, end, *(start + column for column in cuts[part])}
            cuts[whole] -= {0, whole.width}
            cuts[part] |= {column - start for column in cuts[whole] if start < column < end}
    return cuts


def _block(
    graph: Graph, value: Value, blocks: dict[Value, Blocks], start: int, width: int
) -> Value:
    """The columns of `value` from `start`, given the blocks of its operands."""
    operation, operands = value.operation, [blocks[x] for x in value.operands]
    if operation in ("constant", "number"):
        return graph.value(operation, (), 0, value.detail)
    if not operands:
        return graph.leaf(operation, width, value.detail.array, start)
    if operation == "slice":
        return operands[0][value.detail + start]
    if operation == "join":
        last = [overlay for overlay in _overlays(value) if overlay.start <= start][-1]
        return blocks[last.part][start - last.start]
    if operation in REDUCTIONS:
        combine = "add" if operation == "sum" else "maximum"
        each = [graph.reduce(operation, block) for block in operands[0].values()]
        return reduce(lambda x, y: x.then(combine, y), each)
    if operation == "product":
        # [x, h] @ W.T is x @ W_x.T + h @ W_h.T, and the first term needs no state.
        terms = []
        for column, block in operands[0].items():
            whole = graph.product(block, value.detail._replace(column=column), value.width)
            terms.append(graph.slice(whole, start, width))
        return reduce(Value.__add__, terms)
    pieces = [
        own[start if x.width == value.width else 0]
        for x, own in zip(value.operands, operands, strict=True)
    ]
    return graph.value(operation, tuple(pieces), width)
