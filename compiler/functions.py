"""torch's element-wise functions, written with the few operations that a graph has.

Each has torch's name and arguments. At a corner, such as relu's at 0, it has torch's gradient too.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from math import log, pi, sqrt
from typing import Any

import numpy as np
import torch

from handgrad.compiler.graph import Obstacle, Value
from handgrad.compiler.own_graph import own_graph

Operand = Value | float
SIMPLE_POWERS = (0.5, 1, 2, 3, 4, 5, 6, 7, 8)


def where(condition: Value, input: Operand, other: Operand) -> Value:
    return condition.then("where", input, other)


def add(x: Value, other: Operand, alpha: Operand = 1) -> Value:
    return x + _scaled(other, alpha)


def sub(x: Value, other: Operand, alpha: Operand = 1) -> Value:
    return x - _scaled(other, alpha)


def _scaled(x: Operand, factor: Operand) -> Operand:
    return x if factor == 1 else factor * x


def div(x: Value, other: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise Obstacle("uses a division that rounds")
    return x / other


def power(x: Value, exponent: Operand) -> Value:
    if isinstance(exponent, Value) or abs(exponent) not in SIMPLE_POWERS:
        return x.then("pow", exponent)
    if abs(exponent) == 0.5:
        result = x.then("sqrt")
    else:
        result = reduce(Value.__mul__, [x] * int(abs(exponent)))
    return result if exponent > 0 else 1 / result


def equal(x: Value, other: Operand) -> Value:
    return (x <= other) * (x >= other)


def either(x: Value, other: Value) -> Value:
    return (x + other) > 0


def sign(x: Value) -> Value:
    return (x > 0) - (x < 0)


def minimum(x: Value, other: Operand) -> Value:
    return -(-x).then("maximum", -other)


def clamp(
    x: Value,
    min: Operand | None = None,
    max: Operand | None = None,
    has_tensor_bounds: bool | None = None,
) -> Value:
    if has_tensor_bounds is None:
        has_tensor_bounds = isinstance(min, Value) or isinstance(max, Value)
    share = _share_at_bound(has_tensor_bounds)
    # NaN fails every comparison, so it passes through.
    if min is not None:
        below = x <= min if share == 0 else x < min
        x = x.then("maximum", min) if share == 0.5 else where(below, min, x)
    if max is not None:
        above = x >= max if share == 0 else x > max
        x = minimum(x, max) if share == 0.5 else where(above, max, x)
    return x


@cache
def _share_at_bound(is_tensor: bool) -> float:
    """How much of the gradient x gets where it equals a bound. Versions of torch differ."""
    with own_graph():
        x = torch.zeros((), device="cpu", requires_grad=True)
        y = x.clamp(min=x.detach()) if is_tensor else x.clamp(min=0)
        return float(torch.autograd.grad(y, x)[0])


def hardtanh(x: Value, min_val: Operand = -1.0, max_val: Operand = 1.0) -> Value:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def hardsigmoid(x: Value) -> Value:
    """In torch, its slope is a sixth rounded to float32, even in float64."""
    y, slope = hardtanh(x + 3, 0, 6), float(np.float32(1 / 6))
    return y * slope + y.then("detach") * (1 / 6 - slope)


def threshold(x: Value, threshold: Operand, value: Operand) -> Value:
    return where(x <= threshold, value, x)


def leaky_relu(x: Value, negative_slope: Operand = 0.01) -> Value:
    return where(x > 0, x, negative_slope * x)


def expm1(x: Value) -> Value:
    """Equal to exp(x) − 1, without losing the digits of a small x."""
    return (0.5 * x).then("tanh") * (x.then("exp") + 1)


def elu(x: Value, alpha: Operand = 1.0) -> Value:
    # The inner `where` keeps the unused branch finite. Its gradient, 0 · ∞, would be NaN.
    return where(x > 0, x, _scaled(expm1(where(x > 0, 0, x)), alpha))


def softplus(x: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    if beta == 1:
        return where(x > threshold, x, x.then("softplus"))
    return where(beta * x > threshold, x, (beta * x).then("softplus") / beta)


def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1 + (sqrt(2 / pi) * (x + 0.044715 * x * x * x)).then("tanh"))
    return 0.5 * x * (1 + (x * sqrt(0.5)).then("erf"))


def softshrink(x: Value, lambd: Operand = 0.5) -> Value:
    return where(x.then("abs") <= lambd, 0, x - sign(x) * lambd)


def logaddexp(x: Value, other: Value) -> Value:
    larger = x.then("maximum", other).then("detach")
    return larger + ((x - larger).then("exp") + (other - larger).then("exp")).then("log")


def trunc(x: Value) -> Value:
    return where(x < 0, -(-x).then("floor"), x.then("floor"))


def round_to_even(x: Value) -> Value:
    below = x.then("floor")
    is_odd = below - 2 * (below / 2).then("floor")
    return below + (x - below > 0.5) + equal(x - below, 0.5) * is_odd


def safe_sqrt(x: Value) -> Value:
    """The root in a norm or a deviation, whose gradient at 0 is 0."""
    return where(x <= 0, 0, where(x <= 0, 1, x).then("sqrt"))


def _primitive(operation: str) -> Callable[..., Value]:
    return lambda x: x.then(operation)


_PRIMITIVES = "abs neg sqrt exp log log1p sigmoid tanh sin cos erf floor".split()  # noqa: SIM905

FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _primitive(name) for name in _PRIMITIVES},
    "add": add,
    "sub": sub,
    "rsub": lambda x, other: other - x,
    "mul": lambda x, other: x * other,
    "div": div,
    "rdiv": lambda x, other: other / x,
    "reciprocal": lambda x: 1 / x,
    "pow": power,
    "rpow": lambda x, base: x.graph.apply("pow", base, x),
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / x.then("sqrt"),
    "addcmul": lambda x, tensor1, tensor2, value=1: x + _scaled(tensor1 * tensor2, value),
    "addcdiv": lambda x, tensor1, tensor2, value=1: x + _scaled(tensor1 / tensor2, value),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "remainder": lambda x, other: x - other * (x / other).then("floor"),
    "lt": lambda x, other: x < other,
    "le": lambda x, other: x <= other,
    "gt": lambda x, other: x > other,
    "ge": lambda x, other: x >= other,
    "eq": equal,
    "ne": lambda x, other: 1 - equal(x, other),
    "isnan": lambda x: 1 - equal(x, x),
    "and": lambda x, other: x * other,
    "or": either,
    "invert": lambda x: x <= 0,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "sign": sign,
    "ceil": lambda x: -(-x).then("floor"),
    "maximum": lambda x, other: x.then("maximum", other),
    "minimum": minimum,
    "clamp": clamp,
    "clamp_min": clamp,
    "clamp_max": lambda x, max, **options: clamp(x, None, max, **options),
    "round": round_to_even,
    "trunc": trunc,
    "fmod": lambda x, other: x - other * trunc(x / other),
    "logaddexp": logaddexp,
    "copy": lambda x, source: source,
    "fill": lambda x, value: x.graph.constant(0) + value,
    "zero": lambda x: x.graph.constant(0),
    "expm1": expm1,
    "exp2": lambda x: (x * log(2)).then("exp"),
    "log2": lambda x: x.then("log") / log(2),
    "tan": lambda x: x.then("sin") / x.then("cos"),
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "cosh": lambda x: (x.then("exp") + (-x).then("exp")) / 2,
    "relu": partial(threshold, threshold=0, value=0),
    "relu6": partial(hardtanh, min_val=0, max_val=6),
    "threshold": threshold,
    "leaky_relu": leaky_relu,
    "hardtanh": hardtanh,
    "hardsigmoid": hardsigmoid,
    "hardswish": lambda x: x * hardtanh(x + 3, 0, 6) / 6,
    "elu": elu,
    "celu": lambda x, alpha=1.0: alpha * elu(x / alpha),
    "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
    "gelu": gelu,
    "silu": lambda x: x * x.then("sigmoid"),
    "mish": lambda x: x * x.then("softplus").then("tanh"),
    "softplus": softplus,
    "log_sigmoid": lambda x: -(-x).then("softplus"),
    "softsign": lambda x: x / (1 + x.then("abs")),
    "softshrink": softshrink,
    "hardshrink": lambda x, lambd=0.5: where(x.then("abs") <= lambd, 0, x),
    "tanhshrink": lambda x: x - x.then("tanh"),
    "detach": _primitive("detach"),
}

_OTHER_NAMES = {
    "radd": "add",
    "iadd": "add",
    "isub": "sub",
    "subtract": "sub",
    "rmul": "mul",
    "imul": "mul",
    "multiply": "mul",
    "truediv": "div",
    "itruediv": "div",
    "idiv": "div",
    "divide": "div",
    "true_divide": "div",
    "rtruediv": "rdiv",
    "ipow": "pow",
    "mod": "remainder",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "sgn": "sign",
    "special_expit": "sigmoid",
    "logsigmoid": "log_sigmoid",
    "data": "detach",
    "mm": "matmul",
    "bmm": "matmul",
    "mv": "matmul",
    "concat": "cat",
    "concatenate": "cat",
}


def plain_name(name: str) -> str:
    """One name for all of a function's spellings: `__imul__`, `mul_` and `multiply` are `mul`."""
    name = name.strip("_")
    return _OTHER_NAMES.get(name, name)


_RANDOM_WORDS = """
    rand dropout bernoulli uniform multinomial poisson binomial gumbel rrelu exponential cauchy
    geometric standard_gamma dirichlet log_normal
"""


def is_random(name: str) -> bool:
    return name.strip("_") == "normal" or any(word in name for word in _RANDOM_WORDS.split())


def apply_function(name: str, *arguments: Any, **options: Any) -> Value:
    try:
        return FUNCTIONS[name](*arguments, **options)
    except TypeError:
        raise Obstacle(f"uses {name} with arguments that cannot be compiled") from None
