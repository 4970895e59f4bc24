"""A graph's operations in Triton, and the way from a kernel's text to a kernel."""

# mypy: disable-error-code="no-untyped-def"

import hashlib
import inspect
import linecache
from functools import cache
from typing import Any

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    """Near 0 the exponential form cancels, so Lambert's continued fraction takes over."""
    s = x * x
    near = x * (945 + s * (105 + s)) / (945 + s * (420 + 15 * s))
    far = 1 - 2 / (tl.exp(2 * tl.abs(x)) + 1)
    return tl.where(tl.abs(x) < 0.625, near, tl.where(x < 0, -far, far))


@triton.jit
def log1p(x):
    """log(u) for the rounded u = 1 + x, plus the first-order term for what was rounded off."""
    u = 1 + x
    correction = (x - (u - 1)) / u
    return tl.log(u) + tl.where(tl.abs(correction) < 1, correction, 0)


@triton.jit
def power(x, y):
    """A negative x has only whole powers, and the odd ones are negative."""
    size = tl.exp(y * tl.log(tl.where(y == tl.floor(y), tl.abs(x), x)))
    is_odd = y != 2 * tl.floor(y / 2)
    return tl.where(y == 0, 1, tl.where((x < 0) & is_odd, -size, size))


TEMPLATES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "copy": "{}",
    "detach": "{}",
    "less": "({} < {}).to(tl.float32)",
    "at_most": "({} <= {}).to(tl.float32)",
    "where": "tl.where({} != 0, {}, {})",
    "maximum": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
    "softplus": "tl.where({0} < 0, 0, {0}) + log1p(tl.exp(-tl.abs({0})))",
    "tanh": "tanh({})",
    "log1p": "log1p({})",
    "pow": "power({}, {})",
    **{
        name: f"tl.{name}({{}})"
        for name in ("abs", "sqrt", "exp", "log", "sin", "cos", "erf", "floor")
    },
}


@cache
def kernel_from(text: str) -> Any:
    """The function `kernel` of that text. Another batch size or step never compiles it again."""
    file = f"<handgrad kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    # Triton reads a function's source, so it must be able to find it.
    linecache.cache[file] = (len(text), None, text.splitlines(True), file)
    namespace: dict[str, Any] = {
        "tl": tl,
        "tanh": tanh,
        "log1p": log1p,
        "power": power,
        "__name__": __name__,
    }
    exec(compile(text, file, "exec"), namespace)
    # Told that a matrix is aligned, Triton gives each thread four columns of every value. That
    # more than doubles the instructions in a step, and the weights no longer fit in the registers.
    arguments = list(inspect.signature(namespace["kernel"]).parameters)
    return triton.jit(
        namespace["kernel"],
        do_not_specialize=["batch", "turn"],
        do_not_specialize_on_alignment=arguments,
    )
