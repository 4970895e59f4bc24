"""Finds a lesson, checks its inputs, and runs it."""

import ast
import importlib
import inspect
from collections.abc import Callable
from importlib.resources import files
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

from handgrad.errors import UserError, choose, unknown

if TYPE_CHECKING:
    from handgrad.lessons.page import Page

LARGEST = 1e6


def lessons() -> dict[str, str]:
    """Each one's summary, read without importing it."""
    sources = sorted(files("handgrad.lessons.topics").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".py"): ast.get_docstring(ast.parse(file.read_bytes())) or ""
        for file in sources
        if file.name.endswith(".py") and not file.name.startswith("_")
    }


def explain(lesson: str, /, **inputs: Any) -> "Page":
    """Print the result, or show it in a notebook. Its `.values` holds the numbers."""
    summary = choose("lesson", lesson, lessons())
    import torch

    from handgrad.lessons.page import Page

    write: Callable[..., None] = importlib.import_module(
        f"handgrad.lessons.topics.{lesson}"
    ).explain
    _, *parameters = inspect.signature(write).parameters.values()
    known = {parameter.name: parameter for parameter in parameters}
    chosen = {name: parameter.default for name, parameter in known.items()} | inputs
    for name, value in chosen.items():
        chosen[name] = _checked(name, value, choose(f"input of {lesson}", name, known).annotation)
    page = Page(summary, chosen)
    with torch.random.fork_rng([]):
        torch.manual_seed(chosen.get("seed", 0))
        write(page, **chosen)
    return page


def _checked(
    name: str, value: Any, kind: Any, limits: tuple[float, float] = (-LARGEST, LARGEST)
) -> Any:
    """`kind` is int, float, a Literal or a tuple of them. Annotated adds its two limits."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _checked(name, value, arguments[0], arguments[1:])
    if origin is Literal:
        if value not in arguments:
            raise unknown(name, value, arguments)
        return value
    if origin is tuple:
        sizes = range(1, 21) if arguments[-1] is ... else [len(arguments)]
        if not isinstance(value, list | tuple) or len(value) not in sizes:
            count = "1 to 20" if len(sizes) > 1 else sizes[0]
            raise UserError(f"{name} takes a list of {count} entries in [ ], got {value!r}")
        return tuple(_checked(name, entry, arguments[0], limits) for entry in value)
    if type(value) not in (int, kind) or not limits[0] <= value <= limits[1]:
        what = "a whole number" if kind is int else "a number"
        raise UserError(f"{name} takes {what} from {limits[0]:g} to {limits[1]:g}, got {value!r}")
    return kind(value)
