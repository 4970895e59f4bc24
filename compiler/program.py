"""A cell's equations as a list of element-wise instructions, for the compilers.

At each call of a layer, `step` runs once with symbols in place of tensors, and each operation is
noted. The list is all that a kernel depends on, so whatever changes the list gives a new kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any, NamedTuple

COMPARISONS = ("less", "at_most")


class Program(NamedTuple):
    """An instruction is (operation, *places of earlier instructions), ("input", name) or
    ("constant", number). A comparison gives 1.0 or 0.0.
    """

    instructions: tuple[tuple[Any, ...], ...]
    results: tuple[tuple[str, int], ...]  # each one's name and place

    def evaluate(self, back_end: Any, sources: Mapping[str, Any]) -> dict[str, Any]:
        """Run the instructions on `back_end`, which has a method for each operation, and
        `load` for what `sources` gives for an input's name.
        """
        values: list[Any] = []
        for operation, *arguments in self.instructions:
            if operation == "input":
                values.append(back_end.load(sources[arguments[0]]))
            elif operation == "constant":
                values.append(back_end.constant(*arguments))
            else:
                values.append(getattr(back_end, operation)(*(values[place] for place in arguments)))
        return {name: values[place] for name, place in self.results}


@dataclass(frozen=True, eq=False)
class Programs:
    forward: Program  # gives the states, and whatever else step_backward reads
    backward: Program  # gives the gradient of each argument of step
    states: tuple[str, ...]
    previous: tuple[str, ...]
    incoming: tuple[str, ...]
    parameters: tuple[str, ...]
    input_terms: tuple[str, ...]
    recurrent_terms: tuple[str, ...]
    kept: tuple[str, ...]  # what step_backward reads that is not a state, new or previous
    slots: tuple[str, ...]  # the pre-activations: input products only, then shared, then recurrent
    slot_gates: tuple[int, ...]  # each slot's gate, by its place in the weights

    @property
    def gates(self) -> int:
        return len(self.input_terms)

    @property
    def has_separate_gates(self) -> bool:
        return self.input_terms != self.recurrent_terms


def _unary(operation: str) -> Any:
    return lambda x: Symbol(x._tape, (operation, x._place))


def _binary(operation: str) -> Any:
    return lambda x, y: Symbol(x._tape, (operation, x._place, x._symbol(y)._place))


def _reflected(operation: str) -> Any:
    return lambda x, y: Symbol(x._tape, (operation, x._symbol(y)._place, x._place))


class Symbol:
    """Stands for a tensor. Its public methods are the torch functions that can be compiled."""

    __slots__ = ("_operation", "_place", "_tape")

    def __init__(self, tape: dict[tuple[Any, ...], int], instruction: tuple[Any, ...]) -> None:
        self._tape, self._operation = tape, instruction[0]
        self._place = tape.setdefault(instruction, len(tape))  # a repeat is computed once

    def _note(self, operation: str, *operands: Any) -> "Symbol":
        return Symbol(self._tape, (operation, *(self._symbol(x)._place for x in operands)))

    def _symbol(self, value: Any) -> "Symbol":
        if type(value) is Symbol:
            return value
        if not isinstance(value, (int, float)):
            raise TypeError(f"a {type(value).__name__} from outside the cell")
        return Symbol(self._tape, ("constant", float(value)))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> "Symbol":
        first, *rest = args
        anchor = first if type(first) is Symbol else next(x for x in rest if type(x) is Symbol)
        if function.__name__ == "where":
            return anchor._note("where", *args)
        options = dict(kwargs or {})
        if options.get("inplace") is False:
            del options["inplace"]
        return getattr(anchor._symbol(first), function.__name__)(*rest, **options)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name}, which is not among the element-wise operations")

    def __bool__(self) -> bool:
        raise TypeError("a Python branch on a tensor (use torch.where)")

    sub = __sub__ = _binary("sub")
    mul = __mul__ = __rmul__ = __and__ = _binary("mul")
    div = __truediv__ = _binary("div")
    __rsub__, __rtruediv__ = _reflected("sub"), _reflected("div")
    lt = __lt__ = _binary("less")
    le = __le__ = _binary("at_most")
    gt = __gt__ = _reflected("less")
    ge = __ge__ = _reflected("at_most")
    abs = __abs__ = _unary("abs")
    sigmoid, tanh = _unary("sigmoid"), _unary("tanh")
    exp, log, sqrt = _unary("exp"), _unary("log"), _unary("sqrt")
    _sum = _binary("add")

    def add(self, other: Any) -> "Symbol":
        if self._operation in COMPARISONS and self._symbol(other)._operation in COMPARISONS:
            return self | other  # as torch adds booleans
        return self._sum(other)

    def neg(self) -> "Symbol":
        return self * -1

    def pow(self, exponent: Any) -> "Symbol":
        if isinstance(exponent, Symbol) or abs(exponent) not in (0.5, 1, 2, 3, 4, 5, 6, 7, 8):
            raise TypeError("a power other than ±0.5 or a whole number up to ±8")
        power = self.sqrt() if abs(exponent) == 0.5 else reduce(mul, [self] * int(abs(exponent)))
        return power if exponent > 0 else 1 / power

    __add__, __radd__, __neg__, __pow__ = add, add, neg, pow

    def __eq__(self, other: Any) -> Any:
        return (self <= other) & (self >= other)

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)

    def __invert__(self) -> "Symbol":
        return self <= 0

    def __or__(self, other: Any) -> "Symbol":
        return self._sum(other) > 0

    def square(self) -> "Symbol":
        return self * self

    def clamp(self, min: Any = None, max: Any = None) -> "Symbol":
        """NaN fails both comparisons, so it passes through."""
        x = self if min is None else self._note("where", self < min, min, self)
        return x if max is None else self._note("where", x > max, max, x)

    def maximum(self, other: "Symbol") -> "Symbol":
        return self._note("where", other == other, self.clamp(min=other), other)

    def minimum(self, other: "Symbol") -> "Symbol":
        return self._note("where", other == other, self.clamp(max=other), other)

    def relu(self) -> "Symbol":
        return self.clamp(min=0)

    def leaky_relu(self, negative_slope: float = 0.01) -> "Symbol":
        return self._note("where", self > 0, self, negative_slope * self)

    def silu(self) -> "Symbol":
        return self * self.sigmoid()

    def sign(self) -> "Symbol":
        return self._note("sub", self > 0, self < 0)

    def zeros_like(self) -> "Symbol":
        return self._symbol(0)

    def ones_like(self) -> "Symbol":
        return self._symbol(1)


def record_program(
    function: Callable[[Mapping[str, Any]], dict[str, Any]],
    inputs: Sequence[str],
    results: Sequence[str],
) -> Program:
    tape: dict[tuple[Any, ...], int] = {}
    symbols = {name: Symbol(tape, ("input", name)) for name in inputs}
    known = symbols | function(symbols)
    places = tuple([(name, known[name]._place) for name in results])
    return Program(tuple(tape), places)
