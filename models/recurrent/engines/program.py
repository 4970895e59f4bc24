"""A cell's equations as a list of element-wise instructions, for the compilers.

`step` is called once with symbols in place of tensors, and each operation is noted. The list
is all that a kernel depends on, so an edit to any helper or constant gives a new kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partialmethod, reduce
from operator import mul
from typing import Any, NamedTuple

from handgrad.models.recurrent.equations import Equations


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


class Symbol:
    """Stands for a tensor. Its public methods are the torch functions that can be compiled."""

    def __init__(self, tape: dict[tuple[Any, ...], int], *instruction: Any) -> None:
        self._tape, self._operation = tape, instruction[0]
        self._place = tape.setdefault(instruction, len(tape))  # a repeat is computed once

    def _note(self, operation: str, *operands: Any) -> "Symbol":
        return Symbol(self._tape, operation, *(self._symbol(x)._place for x in operands))

    def _symbol(self, value: Any) -> "Symbol":
        if isinstance(value, Symbol):
            return value
        if not isinstance(value, int | float):
            raise TypeError(f"a {type(value).__name__} from outside the cell")
        return Symbol(self._tape, "constant", float(value))

    def _apply(self, operation: str, *others: Any) -> "Symbol":
        return self._note(operation, self, *others)

    def _reflect(self, operation: str, other: Any) -> "Symbol":
        return self._note(operation, other, self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> "Symbol":
        first, *rest = args
        anchor = next(x for x in args if isinstance(x, Symbol))
        if function.__name__ == "where":
            return anchor._note("where", *args)
        options = {k: v for k, v in (kwargs or {}).items() if (k, v) != ("inplace", False)}
        return getattr(anchor._symbol(first), function.__name__)(*rest, **options)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{name}, which is not among the element-wise operations")

    def __bool__(self) -> bool:
        raise TypeError("a Python branch on a tensor (use torch.where)")

    sub = __sub__ = partialmethod(_apply, "sub")
    mul = __mul__ = __rmul__ = __and__ = partialmethod(_apply, "mul")
    div = __truediv__ = partialmethod(_apply, "div")
    __rsub__, __rtruediv__ = partialmethod(_reflect, "sub"), partialmethod(_reflect, "div")
    lt = __lt__ = partialmethod(_apply, "less")
    le = __le__ = partialmethod(_apply, "at_most")
    gt = __gt__ = partialmethod(_reflect, "less")
    ge = __ge__ = partialmethod(_reflect, "at_most")
    abs = __abs__ = partialmethod(_apply, "abs")
    sigmoid, tanh = partialmethod(_apply, "sigmoid"), partialmethod(_apply, "tanh")
    exp, log = partialmethod(_apply, "exp"), partialmethod(_apply, "log")
    sqrt = partialmethod(_apply, "sqrt")

    def add(self, other: Any) -> "Symbol":
        if {self._operation, self._symbol(other)._operation} <= {"less", "at_most"}:
            return self | other  # as torch adds booleans
        return self._apply("add", other)

    def neg(self) -> "Symbol":
        return self._apply("mul", -1)

    def pow(self, exponent: Any) -> "Symbol":
        if isinstance(exponent, Symbol) or abs(exponent) not in (0.5, *range(1, 9)):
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
        return self._apply("add", other) > 0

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


def programs(equations: Equations) -> Programs | str:
    """The cell's instructions, or what it uses that cannot be compiled."""
    states = (*equations.states, *equations.previous)
    kept = tuple(name for name in equations.remembered if name not in states)
    separate = [place for place, gate in enumerate(equations.gates) if gate in equations.separate]
    shared = [place for place in range(len(equations.gates)) if place not in separate]
    slots = [equations.input_terms[gate] for gate in separate + shared]
    slots += [equations.recurrent_terms[gate] for gate in separate]
    try:
        forward = _record(equations.forward, equations.arguments, (*equations.states, *kept))
        backward = _record(equations.backward, equations.backward_arguments, equations.arguments)
    except Exception as error:  # whatever the cell's own code raises on meeting a symbol
        return str(error)
    return Programs(
        forward, backward, tuple(equations.states), equations.previous, equations.incoming,
        tuple(equations.parameters), equations.input_terms, equations.recurrent_terms,
        kept, tuple(slots), (*separate, *shared, *separate),
    )  # fmt: skip


def _record(
    function: Callable[[Mapping[str, Any]], dict[str, Any]],
    inputs: Sequence[str],
    results: Sequence[str],
) -> Program:
    tape: dict[tuple[Any, ...], int] = {}
    symbols = {name: Symbol(tape, "input", name) for name in inputs}
    known = symbols | function(symbols)
    places = tuple((name, known[name]._place) for name in results)
    return Program(tuple(tape), places)
