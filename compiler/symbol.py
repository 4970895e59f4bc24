"""Stand-ins for tensors, which turn an element-wise function into a graph as it runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, partialmethod
from typing import Any, NamedTuple

from handgrad.compiler.functions import FUNCTIONS, apply_function, plain_name
from handgrad.compiler.graph import Graph, Obstacle, Value, in_order

_COMPARISONS = ("less", "at_most")


class Symbol:
    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        self.value = value

    def _call(self, name: str, *others: Any, inplace: bool = False, **options: Any) -> "Symbol":
        graph, arguments = self.value.graph, [_unwrapped(x) for x in others]
        if name in ("zeros_like", "ones_like"):
            return Symbol(graph.constant(name == "ones_like"))
        if inplace:
            raise Obstacle(f"uses {name} in place")
        if name == "add" and _is_comparison(self.value) and _is_comparison(arguments[0]):
            name = "or"  # as torch adds booleans
        options = {key: _unwrapped(x) for key, x in options.items()}
        return Symbol(apply_function(name, self.value, *arguments, **options))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> "Symbol":
        first, *rest = args
        if type(first) is not Symbol:
            graph = next(x for x in rest if type(x) is Symbol).value.graph
            first = Symbol(graph.constant(_unwrapped(first)))
        if function.__name__ == "where":
            return first._call("where", *rest)
        return getattr(first, function.__name__)(*rest, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        is_known = plain_name(name) in FUNCTIONS or name in ("zeros_like", "ones_like")
        if not is_known or name.endswith("_") or name in ("data", "copy", "fill", "zero"):
            raise AttributeError(f"uses {name}, which is not among the element-wise operations")
        return partial(self._call, plain_name(name))

    def __bool__(self) -> bool:
        raise Obstacle("uses a Python branch on a tensor (use torch.where)")

    def where(self, condition: "Symbol", other: Any) -> "Symbol":
        return condition._call("where", self, other)


for _name in "add radd sub rsub mul rmul truediv rtruediv pow rpow neg abs".split():  # noqa: SIM905
    setattr(Symbol, f"__{_name}__", partialmethod(Symbol._call, plain_name(_name)))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "invert"):
    setattr(Symbol, f"__{_name}__", partialmethod(Symbol._call, _name))


def _unwrapped(x: Any) -> Any:
    if type(x) is Symbol:
        return x.value
    if x is None or isinstance(x, int | float | str):
        return x
    raise Obstacle(f"uses a {type(x).__name__} from outside the cell")


def _is_comparison(x: Any) -> bool:
    return isinstance(x, Value) and x.operation in _COMPARISONS


class Program(NamedTuple):
    """A recorded function, as plain tuples that can be compared. It has no widths yet.

    An instruction is ("input", name), ("constant", text), or an operation and the places of the
    earlier instructions that it reads.
    """

    instructions: tuple[tuple[Any, ...], ...]
    results: tuple[tuple[str, int], ...]  # each one's name and place

    def replay(
        self, graph: Graph, arguments: Mapping[str, Value], number: Callable[[float], Value]
    ) -> dict[str, Value]:
        values: list[Value] = []
        for operation, *rest in self.instructions:
            if operation == "input":
                values.append(arguments[rest[0]])
            elif operation == "constant":
                values.append(number(float(rest[0])))
            else:
                values.append(graph.apply(operation, *(values[place] for place in rest)))
        return {name: values[place] for name, place in self.results}


def record_program(
    function: Callable[[Mapping[str, Any]], dict[str, Any]], inputs: Sequence[str]
) -> Program:
    graph = Graph()
    results = function({name: Symbol(graph.value("input", (), 1, name)) for name in inputs})
    values = in_order(symbol.value for symbol in results.values())
    place = {value: k for k, value in enumerate(values)}
    instructions = [
        (value.operation, *([place[x] for x in value.operands] or [value.detail]))
        for value in values
    ]
    named = [(name, place[symbol.value]) for name, symbol in results.items()]
    return Program(tuple(instructions), tuple(named))
