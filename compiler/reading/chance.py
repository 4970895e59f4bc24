"""torch's random functions. Their noise becomes one more input, drawn for all steps at once."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from handgrad.compiler.functions import where
from handgrad.compiler.graph import Value
from handgrad.compiler.reading.elements import Elements
from handgrad.compiler.reading.sources import Weight

Operand = Tensor | Weight


def dropout(e: Elements, x: Operand, p: Any = 0.5, training: bool = True) -> Tensor:
    def dropped(x: Value, u: Value, p: Value) -> Value:
        return x * where(u >= p, 1 / (1 - p), 0)

    return e.each(dropped, x, e.noise("rand", x), e.number(p))


def bernoulli(e: Elements, x: Operand, p: Any = None) -> Tensor:
    return e.each(lambda u, p: u < p, e.noise("rand", x), x if p is None else p)


def uniform(e: Elements, x: Operand, low: Any = 0, to: Any = 1) -> Tensor:
    return e.each(lambda u, low, to: low + u * (to - low), e.noise("rand", x), low, to)


def normal(e: Elements, x: Operand, mean: Any = 0, std: Any = 1) -> Tensor:
    return e.each(lambda z, mean, std: mean + z * std, e.noise("randn", x), mean, std)


# By their exact names. The first argument gives the shape.
DRAWS: dict[str, Callable[..., Tensor]] = {
    "dropout": dropout,
    "dropout_": dropout,
    "bernoulli": bernoulli,
    "bernoulli_": lambda e, x, p=0.5: bernoulli(e, x, p),
    "uniform_": uniform,
    "normal_": normal,
    "rand_like": lambda e, x, **options: e.noise("rand", x),
    "randn_like": lambda e, x, **options: e.noise("randn", x),
}
