"""The pass that derives a step's backward pass, with one short rule for each operation.

It goes through the values from last to first. `d` is the gradient of the loss for a value, and a
rule gives what that adds to the gradient of each operand: the chain rule.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from math import pi, sqrt
from typing import NamedTuple

from handgrad.compiler.functions import equal, sign, where
from handgrad.compiler.graph import Graph, Step, Value, in_order

# Each rule takes d, the value y, and y's operands.
RULES: dict[str, Callable[..., Sequence[Value | None]]] = {
    "copy": lambda d, y, x: [d],
    "neg": lambda d, y, x: [-d],
    "add": lambda d, y, a, b: [d, d],
    "sub": lambda d, y, a, b: [d, -d],
    "mul": lambda d, y, a, b: [2 * d * a, None] if a is b else [d * b, d * a],
    "div": lambda d, y, a, b: [d / b, -(d / b * y)],
    "abs": lambda d, y, x: [d * sign(x)],
    "sqrt": lambda d, y, x: [d / (2 * y)],
    "exp": lambda d, y, x: [d * y],
    "log": lambda d, y, x: [d / x],
    "log1p": lambda d, y, x: [d / (1 + x)],
    "sigmoid": lambda d, y, x: [d * y * (1 - y)],
    "tanh": lambda d, y, x: [d * (1 - y * y)],
    "softplus": lambda d, y, x: [d * x.then("sigmoid")],
    "sin": lambda d, y, x: [d * x.then("cos")],
    "cos": lambda d, y, x: [-(d * x.then("sin"))],
    "erf": lambda d, y, x: [d * (2 / sqrt(pi)) * (-(x * x)).then("exp")],
    "where": lambda d, y, condition, a, b: [None, where(condition, d, 0), where(condition, 0, d)],
    "maximum": lambda d, y, a, b: [d * _share(a, b), d * (1 - _share(a, b))],
    "pow": lambda d, y, a, b: [
        where(equal(b, 0), 0, d * b * a.then("pow", b - 1)),
        where(equal(a, 0), 0, d * y * a.then("log")),
    ],
    "floor": lambda d, y, x: [None],
    "sum": lambda d, y, x: [d],
}
NO_GRADIENT = ("less", "at_most", "detach", "max")  # the largest of a row only steadies exp


def _share(a: Value, b: Value) -> Value:
    """How much of a maximum's gradient goes to a. In a tie, each gets half."""
    return 0.5 * ((a > b) + (a >= b))


class Wanted(NamedTuple):
    """The inputs and matrices that need a gradient. States and vectors always get one."""

    inputs: frozenset[int]
    matrices: frozenset[int]


@dataclass
class Gradients:
    """One step's backward pass, as more values in the step's graph."""

    states: dict[Value, Value]  # each `d_state` value, and the gradient for one step earlier
    inputs: dict[Value, Value]
    vectors: dict[Value, Value]  # still to be summed over examples and steps
    products: dict[Value, Value]  # a matrix's gradient is the sum of d.T @ x over all steps
    of: dict[Value, Value]  # every value's gradient

    @property
    def results(self) -> list[Value]:
        groups = self.states, self.inputs, self.vectors, self.products
        return [d for group in groups for d in group.values()]


def derive(step: Step, wanted: Wanted | None = None) -> Gradients:
    graph, sweep = step.graph, _Sweep(step, wanted)
    d_states = [graph.leaf("d_state", previous.width, *previous.detail) for previous in step.states]
    seeds = list(zip(step.states.values(), d_states, strict=True))
    seeds += [(y, graph.leaf("d_output", y.width, *part)) for part, y in step.outputs.items()]

    if step.hand_written is not None:
        arguments, results, backward = step.hand_written
        sweep.run(seeds, until=results)
        d_results = [sweep.take(y) or _zeros(graph, y.width) for y in results]
        seeds = list(zip(arguments, backward(d_results), strict=True))
    sweep.run(seeds)

    of = sweep.gradients
    earlier = [of.get(previous) or _zeros(graph, previous.width) for previous in step.states]
    products = {y: d for y, d in of.items() if y.operation == "product" and sweep.is_wanted(y)}
    return Gradients(
        states=dict(zip(d_states, earlier, strict=True)),
        inputs={x: d for x, d in of.items() if x.operation == "input"},
        vectors={x: d for x, d in of.items() if x.operation == "vector"},
        products=products,
        of=of,
    )


def _zeros(graph: Graph, width: int) -> Value:
    return graph.spread(graph.constant(0), width)


class _Sweep:
    def __init__(self, step: Step, wanted: Wanted | None) -> None:
        self.graph, self.wanted = step.graph, wanted
        self.gradients: dict[Value, Value] = {}
        # What each value's users have added to its gradient so far.
        self.terms: dict[Value, list[Value]] = defaultdict(list)
        self.slices: dict[Value, list[tuple[int, Value]]] = defaultdict(list)
        self.products: dict[Value, list[Value]] = defaultdict(list)
        self.active: set[Value] = set()  # the values whose gradient leads to a wanted one
        arguments = step.hand_written.arguments if step.hand_written else ()
        for value in in_order([*step.results, *arguments]):
            flows = value.operation not in NO_GRADIENT and self.active.intersection(value.operands)
            if flows or self.is_wanted(value):
                self.active.add(value)
        if step.hand_written:
            self.active.update(step.hand_written.results)

    def is_wanted(self, value: Value) -> bool:
        if value.operation == "input":
            return self.wanted is None or value.detail.array in self.wanted.inputs
        if value.operation == "product":
            return self.wanted is None or value.detail.array in self.wanted.matrices
        return value.operation in ("previous", "vector")

    def run(self, seeds: Iterable[tuple[Value, Value]], until: Container[Value] = ()) -> None:
        for value, d in seeds:
            self._add(value, d, value.width)
        for value in reversed(in_order(list(self.terms), until)):
            if value not in until and (total := self.take(value)) is not None:
                self.gradients[value] = total
                self._pass_on(value, total)

    def _add(self, value: Value, d: Value, user_width: int) -> None:
        if value in self.active:
            d = self.graph.spread(d, max(user_width, value.width))
            # A single number that was repeated collects the gradient of every repeat.
            self.terms[value].append(d if d.width == value.width else self.graph.reduce("sum", d))

    def take(self, value: Value) -> Value | None:
        """The whole gradient of a value, once all its users have been visited."""
        terms = self.terms.pop(value, [])
        if value in self.slices:
            terms.append(self._joined(value.width, self.slices.pop(value)))
        total = reduce(Value.__add__, terms) if terms else None
        for product in self.products.pop(value, []):
            d = self.gradients[product]
            if value.operation == "previous" and total is not None:
                # The product itself adds its term, which saves a pass over the row at each step.
                total = self.graph.value("transposed", (d, total), value.width, product.detail)
            else:
                term = self.graph.value("transposed", (d,), value.width, product.detail)
                total = term if total is None else total + term
        if value.operation == "product" and total is not None and total.operation != "join":
            return self.graph.join([total])  # a product's gradient always lies in one piece
        return total

    def _joined(self, width: int, slices: list[tuple[int, Value]]) -> Value:
        """The gradients of a value's slices, end to end, with zeros where it was not used."""
        edges = {0, width}.union(*({start, start + d.width} for start, d in slices))
        size, *other_sizes = {d.width for _, d in slices}
        if not other_sizes and all(edge % size == 0 for edge in edges):
            edges.update(range(0, width, size))  # threads can share pieces of one width
        pieces = []
        for left, right in pairwise(sorted(edges)):
            terms = [
                self.graph.slice(d, left - start, right - left)
                for start, d in slices
                if start <= left < start + d.width
            ]
            pieces.append(reduce(Value.__add__, terms or [_zeros(self.graph, right - left)]))
        return self.graph.join(pieces)

    def _pass_on(self, y: Value, d: Value) -> None:
        if not self.active.intersection(y.operands) or y.operation in NO_GRADIENT:
            return
        if y.operation == "slice":
            self.slices[y.operands[0]].append((y.detail, d))
        elif y.operation == "product":
            self.products[y.operands[0]].append(y)
        elif y.operation == "join":
            start = 0
            for piece in y.operands:
                self._add(piece, self.graph.slice(d, start, piece.width), piece.width)
                start += piece.width
        else:
            for x, term in zip(y.operands, RULES[y.operation](d, y, *y.operands), strict=True):
                if term is not None:
                    self._add(x, term, y.width)
