"""The error for users' mistakes. The command line prints it as one line, without a traceback."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import TypeVar

T = TypeVar("T")


class UserError(ValueError):
    """Something the user can put right. The message names the cause and the fix."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, pointing to the nearest one."""
    known = list(known)
    nearest = get_close_matches(str(name).lower(), known, n=1)
    fix = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"
    return UserError(f"unknown {kind} {name!r}: {fix}")


def choose(kind: str, name: str, options: Mapping[str, T]) -> T:
    """Look `name` up in `options`, or say what else it could be."""
    if name not in options:
        raise unknown(kind, name, options)
    return options[name]


def require_positive(**values: float) -> None:
    """Refuse any of the named values that is not above zero."""
    for name, value in values.items():
        if not value > 0:
            raise UserError(f"{name} must be greater than zero, got {value}")
