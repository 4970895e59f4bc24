"""Writes values of a graph as PyTorch statements, for people to read."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from typing import NamedTuple

import torch

from handgrad.compiler.derivatives import Gradients
from handgrad.compiler.graph import PRODUCTS, REDUCTIONS, Step, Value, in_order
from handgrad.compiler.reading.names import unused
from handgrad.compiler.reference import compute

LONGEST_EXPRESSION = 60  # letters; a longer part of a statement gets a variable
COMPARISON, SUM, PRODUCT, SIGN, ATOM = range(5)  # how tightly an expression holds together
_INFIX = {"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT)}
_COMPARISONS = {"less": "<", "at_most": "<="}
_ACTIVATIONS = ("sigmoid", "tanh", "exp", "softplus")
_USUAL_NAMES = {"sigmoid": "gate", "tanh": "squashed", "sqrt": "root", "join": "joined"}
_USUAL_NAMES |= dict.fromkeys(("product", "add", "slice"), "a")


class Text(NamedTuple):
    code: str
    tightness: int = ATOM
    is_number: bool = False

    def as_tensor(self) -> "Text":
        return Text(f"x.new_tensor({self.code})") if self.is_number else self

    def within(self, tightness: int) -> str:
        return self.code if self.tightness >= tightness else f"({self.code})"


class Matrix(NamedTuple):
    """A variable that holds a matrix with this shape, or else its transpose."""

    name: str
    shape: tuple[int, int]
    is_transposed: bool

    def part(self, product: Value) -> str:
        """The part that a product uses."""
        _, row, column = product.detail
        sizes = product.width, product.operands[0].width
        sizes = sizes[::-1] if product.operation == "transposed" else sizes
        ranges = [
            ":" if size == whole else f"{start}:{start + size}"
            for start, size, whole in zip((row, column), sizes, self.shape, strict=True)
        ]
        index = ", ".join(ranges[::-1] if self.is_transposed else ranges)
        return self.name if index == ":, :" else f"{self.name}[{index}]"


class Printer:
    """`names` has every leaf, and the values that the user named. The input is called x."""

    def __init__(
        self,
        step: Step,
        gradients: Gradients,
        names: Mapping[Value, str],
        matrices: Sequence[Matrix],
        numbers: Sequence[float],
    ) -> None:
        self.names, self._matrices, self._numbers = dict(names), matrices, numbers
        results = [*step.results, *gradients.results]
        self._is_forward, self._users_own = set(in_order(step.results)), set(names)
        self._values = in_order(results)
        self._uses = Counter(x for value in self._values for x in set(value.operands))
        self._uses.update([*results, *(y.operands[0] for y in gradients.products)])
        self._gradient_of: dict[Value, list[Value]] = {}
        for value, d in gradients.of.items():
            self._gradient_of.setdefault(d, []).append(value)
        self._texts: dict[Value, Text] = {}
        self._is_whole: set[Value] = set()  # those whose tensor is (batch, width), not broadcast
        self._reserved = {"torch", "cell", *(matrix.name for matrix in matrices)}

    def statements(self, results: Iterable[Value]) -> list[str]:
        """Those that the results need, beyond the ones already given."""
        lines = []
        for value in in_order(results, given=self._texts):
            if value in self._texts:
                continue
            text = self._expression(value)
            name = self._variable(value, text) if value.operands and value.width else None
            self._texts[value] = Text(name) if name else text
            if name:
                lines.append(f"{name} = {text.code}")
            lines += self._chunks(value)
        return lines

    def rows(self, value: Value) -> Text:
        """As a (batch, width) tensor."""
        text = self._texts[value]
        if value in self._is_whole:
            return text
        zeros = f"x.new_zeros(len(x), {value.width})"
        return Text(zeros) if text.code == "0" else Text(f"{zeros} + {text.within(PRODUCT)}", SUM)

    def reserve(self, wish: str) -> str:
        name = unused(wish, {*self.names.values(), *self._reserved})
        self._reserved.add(name)
        return name

    def _new_name(self, value: Value, wish: str) -> str:
        self.names[value] = self.reserve(wish)
        return self.names[value]

    def _variable(self, value: Value, text: Text) -> str | None:
        if value in self.names:
            return self.names[value]
        if text.code.isidentifier() or text.is_number:
            return None
        owners = [
            y
            for y in self._gradient_of.get(value, ())
            if y in self.names and y.operation != "vector"
        ]
        is_short = self._uses[value] < 2 and len(text.code) <= LONGEST_EXPRESSION
        if is_short and not self._users_own.intersection(owners):
            return None
        if owners:
            wish = f"d{self.names[owners[0]]}"
            return self._new_name(value, f"{wish}_total" if wish in self.names.values() else wish)
        return self._new_name(value, self._made_up_name(value))

    def _made_up_name(self, value: Value) -> str:
        """For a value that has no variable in the user's source."""
        operation, first = value.operation, value.operands[0]
        users = [y for y in self._values if value in y.operands]
        if value not in self._is_forward:
            return "d"
        if len(users) == 1 and users[0] in self._users_own and users[0].operation in _ACTIVATIONS:
            return f"a_{self.names[users[0]]}"
        if operation in _ACTIVATIONS and first in self._users_own:
            return f"{operation}_{self.names[first]}"
        if operation == "slice" and first in self._users_own:
            return f"{self.names[first]}_{value.detail // value.width + 1}"
        if operation == "sub" and value.operands[1].width == 1 < value.width:
            return "centred"
        if operation == "div" and first.width == 0:
            return "scale"
        if operation == "mul" and value.operands[1].width == 1 < value.width:
            return "scaled"
        return _USUAL_NAMES.get(operation, "term")

    def _chunks(self, whole: Value) -> list[str]:
        """One statement for all its slices, if they divide it evenly."""
        slices = [x for x in self._values if x.operation == "slice" and x.operands[0] is whole]
        slices.sort(key=lambda x: x.detail)
        size = whole.width // max(1, len(slices))
        even = [(start, size) for start in range(0, whole.width, size or 1)]
        if not slices or [(x.detail, x.width) for x in slices] != even:
            return []
        for piece in slices:
            name = self.names.get(piece) or self._new_name(piece, self._made_up_name(piece))
            self._texts[piece] = Text(name)
            self._is_whole |= {piece} if whole in self._is_whole else set()
        names = ", ".join(self.names[piece] for piece in slices)
        return [f"{names} = {self._texts[whole].within(ATOM)}.chunk({len(slices)}, -1)"]

    def _expression(self, value: Value) -> Text:
        operation, operands = value.operation, value.operands
        if value.width == 0:
            return _number_text(self._number(value))
        if operation == "slice" or value.is_element_wise:
            if any(x in self._is_whole and x.width >= value.width for x in operands):
                self._is_whole.add(value)
        elif operation != "vector":
            self._is_whole.add(value)
        if not operands:
            return Text(self.names[value])
        if operation == "slice":
            columns = f"{value.detail}:{value.detail + value.width}"
            return Text(f"{self._texts[operands[0]].within(ATOM)}[..., {columns}]")
        if operation == "join":
            pieces = [self.rows(x) for x in operands]
            listed = ", ".join(piece.code for piece in pieces)
            return pieces[0] if len(pieces) == 1 else Text(f"torch.cat([{listed}], 1)")
        if operation in REDUCTIONS:
            method = "sum" if operation == "sum" else "amax"
            return Text(f"{self.rows(operands[0]).within(ATOM)}.{method}(1, keepdim=True)")
        if operation in PRODUCTS:
            matrix = self._matrices[value.detail.array]
            turned = ".T" if matrix.is_transposed == (operation == "transposed") else ""
            code = f"{self.rows(operands[0]).within(PRODUCT)} @ {matrix.part(value)}{turned}"
            if len(operands) == 2:
                return Text(f"{self._texts[operands[1]].within(SUM)} + {code}", SUM)
            return Text(code, PRODUCT)
        return self._element_wise(value, [self._texts[x] for x in operands])

    def _element_wise(self, value: Value, texts: list[Text]) -> Text:
        operation, operands = value.operation, value.operands
        if operation in ("copy", "detach"):
            return texts[0]
        if operation == "neg":
            return Text(f"-{texts[0].within(ATOM)}", SIGN)
        if operation == "mul" and operands[0] is operands[1]:
            return Text(f"{texts[0].within(ATOM)} ** 2", SIGN)
        if operation in _INFIX:
            sign, tightness = _INFIX[operation]
            left, right = texts[0].within(tightness), texts[1].within(tightness + 1)
            if operation == "add" and right.startswith("-"):
                sign, right = "-", right[1:]
            return Text(f"{left} {sign} {right}", tightness)
        return self._function(value, texts)

    def _function(self, value: Value, texts: list[Text]) -> Text:
        operation = value.operation
        if operation == "where":
            condition, *texts = texts
            is_truth = value.operands[0].operation in _COMPARISONS
            if not is_truth or self._is_counted(value.operands[0]):
                condition = Text(f"{condition.as_tensor().within(SUM)} != 0")
        if operation == "maximum" or all(text.is_number for text in texts):
            texts = [text.as_tensor() for text in texts]
        if operation in _COMPARISONS:
            code = f"{texts[0].within(SUM)} {_COMPARISONS[operation]} {texts[1].within(SUM)}"
            if self._is_counted(value):
                return Text(f"({code}).to(x.dtype)")
            return Text(code, COMPARISON)
        arguments = ", ".join(text.code for text in texts)
        if operation == "where":
            return Text(f"torch.where({condition.code}, {arguments})")
        if operation == "softplus":
            return Text(f"torch.logaddexp({arguments}, x.new_zeros(()))")
        return Text(f"torch.{operation}({arguments})")

    def _is_counted(self, comparison: Value) -> bool:
        """Whether its result is used as a number, and not only as a condition."""
        users = [value for value in self._values if comparison in value.operands]
        return not users or any(
            y.operation != "where" or comparison in y.operands[1:] for y in users
        )

    def _number(self, value: Value) -> float:
        if value.operation == "number":
            return self._numbers[value.detail]
        operands = [torch.tensor(self._number(x), dtype=torch.float64) for x in value.operands]
        return float(compute(value, operands, torch.empty(0, dtype=torch.float64)))


def _number_text(number: float) -> Text:
    if not isfinite(number):
        return Text(f"float('{number}')", is_number=True)
    code = f"{number:.0f}" if number.is_integer() and abs(number) < 1e9 else repr(number)
    return Text(code, SIGN if code.startswith("-") else ATOM, is_number=True)
