"""Whether a function's text alone decides what it computes, as is so for the built-in cells.

Recording a cell's operations at every call notices any edit, but takes longer than a small layer's
arithmetic. A self-contained function can only change if its code is replaced, or if one of the few
global names that it reads is given another value. That is quick to see.
"""

import dis
from collections.abc import Callable, Hashable
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch

ELEMENT_WISE = ("sigmoid", "tanh", "relu", "exp", "log", "sqrt", "where", "zeros_like", "ones_like")
_PURE_FUNCTIONS = {id(getattr(torch, name)) for name in ELEMENT_WISE}


def identity(function: Callable[..., Any] | None) -> Hashable | None:
    """Its code and every global value that it reads, or None if more than those may matter."""
    if type(function) is not FunctionType or function.__closure__:
        return None
    names = _global_names(function.__code__)
    if names is None:
        return None
    values = tuple([function.__globals__.get(name) for name in names])
    for value in values:
        if id(value) not in _PURE_FUNCTIONS and type(value) not in (int, float):
            return None
    return function.__code__, values


@lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """None if the code could reach further, through an import or a function of its own."""
    instructions = list(dis.get_instructions(code))
    for instruction in instructions:
        if instruction.opname == "IMPORT_NAME" or isinstance(instruction.argval, CodeType):
            return None
    return tuple({each.argval for each in instructions if each.opname == "LOAD_GLOBAL"})
