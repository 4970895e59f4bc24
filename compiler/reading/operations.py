"""torch's functions that are not element-wise, written with products and sums along rows.

Each takes the `Elements`, and then torch's own arguments. A tensor arrives as labels or a `Weight`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from operator import add, mul, sub, truediv
from typing import Any

import torch
from torch import Tensor

from handgrad.compiler.functions import FUNCTIONS, SIMPLE_POWERS, safe_sqrt
from handgrad.compiler.graph import MatrixPart, Obstacle, Value
from handgrad.compiler.reading.elements import MIXES, MOST_ROWS, Elements
from handgrad.compiler.reading.sources import Number, Weight

Operand = Tensor | Weight
Axes = int | Sequence[int] | None


def _shape(x: Operand) -> Sequence[int]:
    return x.distinct_shape if isinstance(x, Weight) else x.shape


# Products


def _contract(
    e: Elements, a: Operand, a_axes: list[Any], b: Operand, b_axes: list[Any], kept: list[Any]
) -> Tensor:
    """Any product of two tensors whose axes have names, as in einsum."""
    if isinstance(a, Weight):
        a, a_axes, b, b_axes = b, b_axes, a, a_axes
    if isinstance(a, Weight) or any(len(set(axes)) < len(axes) for axes in (a_axes, b_axes)):
        raise Obstacle("uses a product that cannot be compiled")
    if isinstance(b, Tensor):
        axes = [*kept, *dict.fromkeys(axis for axis in a_axes + b_axes if axis not in kept)]
        terms = e.each(mul, _aligned(a, a_axes, axes), _aligned(b, b_axes, axes))
        return e.reduce("sum", terms[..., None], range(len(kept), len(axes) + 1))

    # An axis of size 1 is repeated to fit the other tensor, so it counts as missing.
    in_a = {axis: size for axis, size in zip(a_axes, a.shape, strict=True) if size > 1}
    in_b = {axis: size for axis, size in zip(b_axes, _shape(b), strict=True) if size > 1}
    if any(axis not in kept for axis in in_a.keys() ^ in_b.keys()):
        raise Obstacle("uses a product that cannot be compiled")
    heads = [axis for axis in in_b if axis in in_a and axis in kept]
    summed = [axis for axis in in_b if axis not in kept]
    made = [axis for axis in in_b if axis not in in_a]
    rows = [axis for axis in in_a if axis not in in_b]
    count, depth, width = (prod(in_b[axis] for axis in axes) for axes in (heads, summed, made))
    if count > MOST_ROWS:
        raise Obstacle("uses a product with too many separate matrices")
    order = [*heads, *made, *summed, *(axis for axis in b_axes if axis not in in_b)]
    matrix = e.sources.matrix(b, [b_axes.index(axis) for axis in order], depth)
    by_head = _aligned(a, a_axes, heads + rows + summed).reshape(count, -1, depth)
    results = [e.product(x, MatrixPart(matrix, k * width), width) for k, x in enumerate(by_head)]
    axes = heads + rows + made
    return _aligned(torch.stack(results).view([(in_a | in_b)[axis] for axis in axes]), axes, kept)


def _aligned(x: Tensor, own: list[Any], axes: list[Any]) -> Tensor:
    """x with those axes, in that order. Any others of its own have size 1."""
    order = [own.index(axis) for axis in axes if axis in own]
    order += [k for k in range(len(own)) if k not in order]
    return x.permute(order).reshape([x.shape[own.index(a)] if a in own else 1 for a in axes])


def matmul(e: Elements, a: Operand, other: Operand) -> Tensor:
    a_dim, b_dim = len(_shape(a)), len(_shape(other))
    a_axes = ["k"] if a_dim == 1 else [*range(2 - a_dim, 0), "i", "k"]
    b_axes = ["k"] if b_dim == 1 else [*range(2 - b_dim, 0), "k", "j"]
    return _contract(e, a, a_axes, other, b_axes, [*range(2 - max(a_dim, b_dim), 0), "i", "j"])


def einsum(e: Elements, equation: str, *operands: Any) -> Tensor:
    operands = tuple(operands[0]) if len(operands) == 1 and type(operands[0]) is list else operands
    left, arrow, right = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not arrow:
        raise Obstacle("uses an einsum that lacks '->', or has other than two tensors")

    def axes(letters: str, dim: int) -> list[Any]:
        before, dots, after = letters.partition("...")
        return [*before, *range(len(before + after) - dim if dots else 0, 0), *after]

    a_axes, b_axes = map(axes, left.split(","), (len(_shape(x)) for x in operands))
    unnamed = len({axis for axis in a_axes + b_axes if isinstance(axis, int)})
    kept = axes(right, len(right.replace("...", "")) + unnamed)
    return _contract(e, operands[0], a_axes, operands[1], b_axes, kept)


def linear(e: Elements, x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    leading = list(range(len(_shape(x)) - 1))
    y = _contract(e, x, [*leading, "k"], weight, ["j", "k"], [*leading, "j"])
    return y if bias is None else e.each(add, y, bias)


def addmm(
    e: Elements, x: Operand, mat1: Operand, mat2: Operand, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    if e.sources.pinned(beta) != 1:
        raise Obstacle("uses addmm with a beta")
    return e.each(FUNCTIONS["add"], x, matmul(e, mat1, mat2), alpha)


def cumsum(e: Elements, x: Tensor, dim: int) -> Tensor:
    triangle = e.sources.pattern(x.shape[dim], x.shape[dim], lambda i, j: j <= i)
    return e.product(x.movedim(dim, -1), triangle, x.shape[dim]).movedim(-1, dim)


# Sums. They keep their axes, with size 1.


def _axes(x: Tensor, dim: Axes) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(x.dim())


def _count(x: Tensor, dim: Axes) -> int:
    return prod(x.shape[axis] for axis in _axes(x, dim))


def total(e: Elements, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return e.reduce("sum", x, _axes(x, dim))


def _largest(e: Elements, x: Tensor, dim: Axes) -> Tensor:
    return e.each(FUNCTIONS["detach"], e.reduce("max", x, _axes(x, dim)))


def amax(e: Elements, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    """The mean of the numbers that equal the largest, so that they share its gradient."""
    is_largest = e.each(FUNCTIONS["eq"], x, _largest(e, x, dim))
    chosen = e.each(FUNCTIONS["where"], is_largest, x, 0)
    return e.each(truediv, total(e, chosen, dim), total(e, is_largest, dim))


def mean(e: Elements, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return e.each(truediv, total(e, x, dim), _count(x, dim))


def _squares(e: Elements, x: Tensor, dim: Axes) -> Tensor:
    return total(e, e.each(FUNCTIONS["square"], x), dim)


def var(
    e: Elements,
    x: Tensor,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Any = None,
) -> Tensor:
    if isinstance(dim, bool):  # x.var(False) is over all axes
        raise Obstacle(MIXES)
    lost = unbiased if correction is None else e.sources.pinned(correction)
    return e.each(truediv, _squares(e, e.each(sub, x, mean(e, x, dim)), dim), _count(x, dim) - lost)


def std(e: Elements, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return e.each(safe_sqrt, var(e, x, *arguments, **options))


def norm(e: Elements, x: Tensor, p: Any = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    if e.sources.pinned(p) in (2, "fro", None):
        return e.each(safe_sqrt, _squares(e, x, dim))
    if e.sources.pinned(p) != 1:
        raise Obstacle("uses a norm other than the 1-norm or the 2-norm")
    return total(e, e.each(FUNCTIONS["abs"], x), dim)


def vector_norm(
    e: Elements, x: Tensor, ord: Any = 2, dim: Axes = None, keepdim: bool = False
) -> Tensor:
    if not isinstance(dim, int):
        raise Obstacle("uses a norm over several axes")
    return norm(e, x, ord, dim)


def normalize(e: Elements, x: Tensor, p: Any = 2, dim: Axes = 1, eps: Any = 1e-12) -> Tensor:
    return e.each(truediv, x, clamp("clamp", e, norm(e, x, p, dim), eps))


def log_softmax(e: Elements, x: Tensor, dim: int) -> Tensor:
    return e.each(sub, x, logsumexp(e, x, dim))


def logsumexp(e: Elements, x: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    largest = _largest(e, x, dim)
    powers = e.each(lambda x, m: (x - m).then("exp"), x, largest)
    return e.each(lambda sum, m: sum.then("log") + m, total(e, powers, dim), largest)


def softmax(e: Elements, x: Tensor, dim: int) -> Tensor:
    powers = e.each(lambda x, m: (x - m).then("exp"), x, _largest(e, x, dim))
    return e.each(mul, powers, e.each(FUNCTIONS["reciprocal"], total(e, powers, dim)))


# Normalisation


def _scaled(e: Elements, x: Tensor, weight: Any, bias: Any) -> Tensor:
    x = x if weight is None else e.each(mul, x, weight)
    return x if bias is None else e.each(add, x, bias)


def _to_unit_size(e: Elements, x: Tensor, axes: Sequence[int], eps: Any) -> Tensor:
    def scale(squares: Value, eps: Value) -> Value:
        return 1 / (squares / _count(x, axes) + eps).then("sqrt")

    return e.each(mul, x, e.each(scale, _squares(e, x, axes), eps))


def layer_norm(
    e: Elements,
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Tensor:
    axes = range(-len(normalized_shape), 0)
    centred = e.each(sub, x, mean(e, x, axes))
    return _scaled(e, _to_unit_size(e, centred, axes, eps), weight, bias)


def rms_norm(
    e: Elements, x: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Tensor:
    eps = torch.finfo(e.sources.dtype).eps if eps is None else eps
    return _scaled(e, _to_unit_size(e, x, range(-len(normalized_shape), 0), eps), weight, None)


def _by_channel(e: Elements, x: Tensor, weight: Any) -> Any:
    """A weight with one number for each channel, shaped to fit x."""
    return None if weight is None else e.labels(weight).reshape(-1, *[1] * (x.dim() - 2))


def group_norm(
    e: Elements, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Tensor:
    groups = x.reshape(len(x), num_groups, -1)
    y = layer_norm(e, groups, groups.shape[2:], eps=eps).reshape(x.shape)
    return _scaled(e, y, _by_channel(e, x, weight), _by_channel(e, x, bias))


def batch_norm(
    e: Elements,
    x: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Tensor:
    if training:
        raise Obstacle(MIXES)
    mean, var, weight, bias = (
        _by_channel(e, x, w) for w in (running_mean, running_var, weight, bias)
    )
    y = e.each(lambda x, mean, var, eps: (x - mean) / (var + eps).then("sqrt"), x, mean, var, eps)
    return _scaled(e, y, weight, bias)


# Activations that are more than a formula


def power(e: Elements, x: Operand, exponent: Any) -> Tensor:
    if isinstance(exponent, Number) and abs(exponent.value) in SIMPLE_POWERS:
        exponent = e.sources.pinned(exponent)
    return e.each(FUNCTIONS["pow"], x, exponent)


def clamp(name: str, e: Elements, x: Operand, *bounds: Any, **named: Any) -> Tensor:
    are_tensors = any(isinstance(bound, Tensor | Weight) for bound in (*bounds, *named.values()))
    return e.each(FUNCTIONS[name], x, *bounds, **named, has_tensor_bounds=are_tensors)


def glu(e: Elements, x: Tensor, dim: int = -1) -> Tensor:
    return e.each(lambda a, b: a * b.then("sigmoid"), *x.chunk(2, dim))


def prelu(e: Elements, x: Tensor, weight: Weight) -> Tensor:
    return e.each(FUNCTIONS["leaky_relu"], x, _by_channel(e, x, weight))


def extreme(name: str, e: Elements, x: Operand, other: Any = None, **options: Any) -> Tensor:
    """torch.max and torch.min, given two tensors."""
    if not isinstance(other, Tensor | Weight):
        raise Obstacle(f"uses the {name} along an axis")
    return e.each(FUNCTIONS[name], x, other)


# torch.nn's cells


def lstm_cell(e: Elements, x: Tensor, state: Sequence[Tensor], *weights: Any) -> tuple[Tensor, ...]:
    def new_c(i: Value, f: Value, g: Value, c: Value) -> Value:
        return f.then("sigmoid") * c + i.then("sigmoid") * g.then("tanh")

    i, f, g, o = e.each(add, *_both_products(e, x, state[0], *weights)).chunk(4, -1)
    c = e.each(new_c, i, f, g, state[1])
    return e.each(lambda o, c: o.then("sigmoid") * c.then("tanh"), o, c), c


def gru_cell(e: Elements, x: Tensor, h: Tensor, *weights: Any) -> Tensor:
    def new_h(h: Value, *terms: Value) -> Value:
        x_r, x_z, x_n, h_r, h_z, h_n = terms
        n = (x_n + (x_r + h_r).then("sigmoid") * h_n).then("tanh")
        return n + (x_z + h_z).then("sigmoid") * (h - n)

    ax, ah = _both_products(e, x, h, *weights)
    return e.each(new_h, h, *ax.chunk(3, -1), *ah.chunk(3, -1))


def rnn_cell(activation: str, e: Elements, x: Tensor, h: Tensor, *weights: Any) -> Tensor:
    return e.each(lambda ax, ah: FUNCTIONS[activation](ax + ah), *_both_products(e, x, h, *weights))


def _both_products(
    e: Elements, x: Tensor, h: Tensor, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, Tensor]:
    return linear(e, x, w_ih, b_ih), linear(e, h, w_hh, b_hh)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "matmul": matmul,
    "rmatmul": lambda e, b, a: matmul(e, a, b),
    "einsum": einsum,
    "linear": linear,
    "addmm": addmm,
    "baddbmm": addmm,
    "cumsum": cumsum,
    "sum": total,
    "mean": mean,
    "amax": amax,
    "var_mean": lambda e, x, dim, *rest, **options: (
        var(e, x, dim, *rest, **options),
        mean(e, x, dim),
    ),
    "var": var,
    "std": std,
    "norm": norm,
    "linalg_norm": vector_norm,
    "linalg_vector_norm": vector_norm,
    "normalize": normalize,
    "softmax": softmax,
    "log_softmax": log_softmax,
    "logsumexp": logsumexp,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "group_norm": group_norm,
    "batch_norm": batch_norm,
    "pow": power,
    **{name: partial(clamp, name) for name in ("clamp", "clamp_min", "clamp_max")},
    "glu": glu,
    "prelu": prelu,
    "max": partial(extreme, "maximum"),
    "min": partial(extreme, "minimum"),
    "lstm_cell": lstm_cell,
    "gru_cell": gru_cell,
    "rnn_tanh_cell": partial(rnn_cell, "tanh"),
    "rnn_relu_cell": partial(rnn_cell, "relu"),
}
