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
LONGEST_LIST = 20


def lessons() -> dict[str, str]:
    """Each lesson's name and summary. The files are read, not imported, so torch is not loaded."""
    sources = sorted(files("handgrad.lessons.topics").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".py"): ast.get_docstring(ast.parse(file.read_bytes())) or ""
        for file in sources
        if file.name.endswith(".py") and not file.name.startswith("_")
    }


def explain(lesson: str, /, **inputs: Any) -> "Page":
    """Run a lesson and return its page, which can be printed or shown in a notebook.

    The page's `values` holds the numbers that the lesson computed.
    """
    summary = choose("lesson", lesson, lessons())
    import torch

    from handgrad.lessons.page import Page

    module = importlib.import_module(f"handgrad.lessons.topics.{lesson}")
    write: Callable[..., None] = module.explain
    _, *parameters = inspect.signature(write).parameters.values()
    known = {parameter.name: parameter for parameter in parameters}
    chosen = {name: parameter.default for name, parameter in known.items()} | inputs
    for name, value in chosen.items():
        parameter = choose(f"input of {lesson}", name, known)
        chosen[name] = _checked(name, value, parameter.annotation)
    page = Page(summary, chosen)
    with torch.random.fork_rng([]):
        torch.manual_seed(chosen.get("seed", 0))
        write(page, **chosen)
    return page


def _checked(
    name: str, value: Any, kind: Any, limits: tuple[float, float] = (-LARGEST, LARGEST)
) -> Any:
    """Return the value as the type `kind`, or refuse it if it does not fit.

    `kind` is int, float, a Literal, or a tuple of these. `Annotated[int, 1, 9]` also gives the
    lowest and the highest value allowed.
    """
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _checked(name, value, arguments[0], arguments[1:])
    if origin is Literal:
        if value not in arguments:
            raise unknown(name, value, arguments)
        return value
    if origin is tuple:
        if arguments[-1] is ...:
            fewest, most = 1, LONGEST_LIST
            count = f"{fewest} to {most}"
        else:
            fewest = most = len(arguments)
            count = str(most)
        if not isinstance(value, list | tuple) or not fewest <= len(value) <= most:
            raise UserError(f"{name} takes a list of {count} entries in [ ], got {value!r}")
        return tuple(_checked(name, entry, arguments[0], limits) for entry in value)
    if type(value) not in (int, kind) or not limits[0] <= value <= limits[1]:
        what = "a whole number" if kind is int else "a number"
        raise UserError(f"{name} takes {what} from {limits[0]:g} to {limits[1]:g}, got {value!r}")
    return kind(value)
