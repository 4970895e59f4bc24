"""One time step as a graph of values. Each value is a row of numbers that belongs to one example.

Every pass of the compiler reads or writes such a graph, and `print(step)` shows it. The operations:

    input, previous, vector     some columns of an input, of the last step's state, or of a weight
    d_output, d_state           in a backward pass, the gradients that reach the step's results
    constant, number            a fixed number, and one that is given anew at each call
    product                     row @ W.T, with a matrix W that is the same at every step
    transposed                  row @ W, added to a second row if there is one
    slice, join                 a part of a row, and rows end to end
    sum, max                    along a row
    add, tanh, where, ...       element by element; a comparison gives 1.0 or 0.0

A value of width 1 is repeated to fit a wider one. So is a value of width 0, which is made from
numbers alone, and is thus the same for all examples.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

LEAVES = frozenset({"input", "previous", "vector", "d_output", "d_state", "constant", "number"})
PRODUCTS = frozenset({"product", "transposed"})
REDUCTIONS = frozenset({"sum", "max"})
_NOT_ELEMENT_WISE = LEAVES | PRODUCTS | REDUCTIONS | {"slice", "join"}


class Obstacle(Exception):
    """What a cell does that cannot be compiled. It reads on from the words "the cell"."""


class Part(NamedTuple):
    """Where a value lies: in which array of its kind, and from which column."""

    array: int
    start: int = 0


class MatrixPart(NamedTuple):
    array: int
    row: int = 0
    column: int = 0


def _operator(operation: str) -> Callable[["Value", "Value | float"], "Value"]:
    return lambda x, y: x.graph.apply(operation, x, y)


def _reflected(operation: str) -> Callable[["Value", "Value | float"], "Value"]:
    return lambda x, y: x.graph.apply(operation, y, x)


@dataclass(eq=False, slots=True, repr=False)
class Value:
    graph: "Graph"
    order: int  # a value comes after its operands
    operation: str
    operands: tuple["Value", ...]
    width: int
    detail: Any  # a leaf's or product's part, a slice's start, a constant, or a number's place

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __lt__, __gt__ = _operator("less"), _reflected("less")
    __le__, __ge__ = _operator("at_most"), _reflected("at_most")

    def __neg__(self) -> "Value":
        return self.then("neg")

    def then(self, operation: str, *others: "Value | float") -> "Value":
        return self.graph.apply(operation, self, *others)

    @property
    def is_element_wise(self) -> bool:
        return self.operation not in _NOT_ELEMENT_WISE

    def __repr__(self) -> str:
        return f"v{self.order}"


class Graph:
    """Makes values. Asked twice for the same one, it gives the same object."""

    def __init__(self) -> None:
        self._values: dict[tuple[Any, ...], Value] = {}

    def __len__(self) -> int:
        return len(self._values)

    def value(
        self, operation: str, operands: tuple[Value, ...], width: int, detail: Any = None
    ) -> Value:
        key = operation, operands, width, detail
        found = self._values.get(key)
        if found is None:
            found = self._values[key] = Value(self, len(self._values), *key)
        return found

    def leaf(self, operation: str, width: int, array: int, start: int = 0) -> Value:
        return self.value(operation, (), width, Part(array, start))

    def constant(self, number: float) -> Value:
        return self.value("constant", (), 0, repr(float(number)))  # as text, NaN equals itself

    def number(self, place: int) -> Value:
        return self.value("number", (), 0, place)

    def apply(self, operation: str, *operands: Value | float) -> Value:
        """An element-wise operation."""
        values = tuple([x if isinstance(x, Value) else self.constant(x) for x in operands])
        if operation == "add" and all(x.operation == "sum" for x in values):
            first, second = (x.operands[0] for x in values)
            if first.width == second.width:  # a sum along a row costs more than an addition
                return self.reduce("sum", first + second)
        return self.value(operation, values, max([x.width for x in values]))

    def spread(self, x: Value, width: int) -> Value:
        """x, repeated if it is a single number."""
        return x if x.width == width else self.value("copy", (x,), width)

    def reduce(self, operation: str, x: Value) -> Value:
        return x if x.width == 1 else self.value(operation, (x,), 1)

    def slice(self, x: Value, start: int, width: int) -> Value:
        if x.width in (0, 1, width):
            return x
        if x.operation == "slice":
            return self.slice(x.operands[0], x.detail + start, width)
        return self.value("slice", (x,), width, start)

    def join(self, pieces: Sequence[Value]) -> Value:
        return self.value("join", tuple(pieces), sum(piece.width for piece in pieces))

    def product(self, x: Value, matrix: MatrixPart, width: int) -> Value:
        if x.operation in ("vector", "slice", "product"):
            x = self.value("copy", (x,), x.width)  # an operand needs a place of its own in a row
        return self.value("product", (x,), width, matrix)


def in_order(results: Iterable[Value], given: Container[Value] = ()) -> list[Value]:
    """The results and all that they are made from, operands first. It stops at `given` values."""
    found: set[Value] = set()
    waiting = list(results)
    while waiting:
        value = waiting.pop()
        if value not in found:
            found.add(value)
            if value not in given:
                waiting += value.operands
    return sorted(found, key=lambda value: value.order)


def describe(value: Value) -> str:
    """One line, such as `v7[64] = slice(v5, 128)`."""
    arguments = [*value.operands, *([] if value.detail is None else [value.detail])]
    return f"{value}[{value.width}] = {value.operation}({', '.join(map(str, arguments))})"


class HandWritten(NamedTuple):
    """A part of a step that comes with its own backward pass."""

    arguments: tuple[Value, ...]
    results: tuple[Value, ...]
    backward: Callable[[Sequence[Value]], Sequence[Value]]  # from the results' gradients


class Shapes(NamedTuple):
    """The width of each array that a step reads or writes, and the shape of each matrix."""

    inputs: tuple[int, ...]
    matrices: tuple[tuple[int, int], ...]
    vectors: tuple[int, ...]
    states: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Step:
    graph: Graph
    shapes: Shapes
    states: dict[Value, Value]  # each `previous` value, and the new value that replaces it
    outputs: dict[Part, Value]
    hand_written: HandWritten | None = None

    @property
    def results(self) -> list[Value]:
        return [*self.states.values(), *self.outputs.values()]

    def __str__(self) -> str:
        lines = [str(self.shapes), *map(describe, in_order([*self.states, *self.results]))]
        lines += [f"next {previous} = {new}" for previous, new in self.states.items()]
        lines += [f"output {part} = {value}" for part, value in self.outputs.items()]
        return "\n".join(lines)
