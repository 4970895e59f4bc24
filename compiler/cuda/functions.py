"""A cell's `step` and `step_backward` as Triton functions, written out from their instructions."""

import hashlib
import linecache
from collections.abc import Mapping, Sequence
from functools import cache, partialmethod
from typing import Any

import triton
import triton.language as tl

from handgrad.compiler.program import Program, Programs


@triton.jit
def tanh(x):  # type: ignore[no-untyped-def]
    """Near 0 the exponential form cancels, so Lambert's continued fraction takes over."""
    s = x * x
    near = x * (945 + s * (105 + s)) / (945 + s * (420 + 15 * s))
    far = 1 - 2 / (tl.exp(2 * tl.abs(x)) + 1)
    return tl.where(tl.abs(x) < 0.625, near, tl.where(x < 0, -far, far))


class Source:
    """A back end for `Program.evaluate` whose values are the names of variables."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def _line(self, template: str, *arguments: Any) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"    {name} = {template.format(*arguments)}")
        return name

    load = partialmethod(_line, "{}")
    constant = partialmethod(_line, "tl.full(zero.shape, float('{}'), tl.float32)")
    add, sub = partialmethod(_line, "{} + {}"), partialmethod(_line, "{} - {}")
    mul, div = partialmethod(_line, "{} * {}"), partialmethod(_line, "{} / {}")
    abs, sqrt = partialmethod(_line, "tl.abs({})"), partialmethod(_line, "tl.sqrt({})")
    exp, log = partialmethod(_line, "tl.exp({})"), partialmethod(_line, "tl.log({})")
    sigmoid, tanh = partialmethod(_line, "1 / (1 + tl.exp(-{}))"), partialmethod(_line, "tanh({})")
    less = partialmethod(_line, "({} < {}).to(tl.float32)")
    at_most = partialmethod(_line, "({} <= {}).to(tl.float32)")
    where = partialmethod(_line, "tl.where({} != 0, {}, {})")


def _items(group: str, names: Sequence[str]) -> dict[str, str]:
    return {name: f"{group}[{place}]" for place, name in enumerate(names)}


def _function(
    signature: str, program: Program, sources: Mapping[str, str], *results: Sequence[str]
) -> Any:
    """A function that returns one flat tuple. A result that the program lacks is zero."""
    source = Source()
    values = program.evaluate(source, sources)
    returned = "".join(f"{values.get(name, 'zero')}, " for names in results for name in names)
    text = "\n".join([f"def cell(zero, {signature}):", *source.lines, f"    return ({returned})\n"])
    file = f"<handgrad cell {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    # Triton reads a function's source, so it must be able to find it.
    linecache.cache[file] = (len(text), None, text.splitlines(True), file)
    namespace = {"tl": tl, "tanh": tanh, "__name__": __name__}
    exec(compile(text, file, "exec"), namespace)
    return triton.jit(namespace["cell"])


@cache
def step(programs: Programs) -> Any:
    """Takes tuples of tiles, and returns the new states and then what is to be kept."""
    x_terms, h_terms = _items("ax", programs.input_terms), _items("ah", programs.recurrent_terms)
    sums = {name: f"{x_terms[name]} + {h_terms[name]}" for name in x_terms if name in h_terms}
    sources = x_terms | h_terms | sums
    sources |= _items("state", programs.previous) | _items("per_unit", programs.parameters)
    return _function(
        "ax, ah, state, per_unit", programs.forward, sources, programs.states, programs.kept
    )


@cache
def step_backward(programs: Programs) -> Any:
    """Returns the gradients of ax and of ah, gate by gate, of the states, and of the parameters."""
    sources = _items("d", programs.incoming) | _items("previous", programs.previous)
    sources |= _items("new", programs.states + programs.kept) | _items(
        "per_unit", programs.parameters
    )
    results = programs.input_terms, programs.recurrent_terms, programs.previous, programs.parameters
    return _function("d, previous, new, per_unit", programs.backward, sources, *results)
