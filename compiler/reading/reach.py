"""Finds all that a cell's code can reach: its attributes, and the variables that it names."""

import dis
import logging
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

MOST_ITEMS = 1000  # a longer container is watched by its length and its last item
DEEPEST = 6  # how many other objects may lie between a module and what is watched
PLAIN = (int, float, str, bytes, type(None), torch.dtype, torch.device, np.generic)
_MISSING, _EMPTY_CELL = object(), CellType()
_LIBRARIES = frozenset({"torch", "numpy", *sys.stdlib_module_names})
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator, Iterator)
_OUTSIDE_WORLD = frozenset({"random", "numpy.random", "time", "logging"})


class Variable:
    """One entry of a namespace, or a function's free variable. Iterating gives its value now."""

    def __init__(self, holder: Any, name: str) -> None:
        self.holder, self.name = holder, name

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.holder, CellType):
            is_empty = self.holder == _EMPTY_CELL
            yield _MISSING if is_empty else self.holder.cell_contents
        elif isinstance(self.holder, dict):
            yield self.holder.get(self.name, _MISSING)
        elif isinstance(self.holder, type | ModuleType):
            yield vars(self.holder).get(self.name, _MISSING)
        else:
            yield getattr(self.holder, self.name, _MISSING)

    def restore(self, value: Any) -> None:
        if value is next(iter(self)) or value is _MISSING:
            return
        if isinstance(self.holder, dict):
            self.holder[self.name] = value
        else:
            is_free = isinstance(self.holder, CellType)
            setattr(self.holder, "cell_contents" if is_free else self.name, value)


class Reach:
    def __init__(self, cell: nn.Module) -> None:
        self.tensors: dict[int, Tensor] = {}  # by id
        self.modules: list[nn.Module] = []
        self.containers: list[Any] = []  # dictionaries, lists and sets, and objects' attributes
        self.variables: list[Variable] = []
        self.long: list[Any] = []
        self.arrays: list[np.ndarray] = []
        self.generators: list[Any] = []
        self.lazy: list[Any] = []
        self._seen: set[int] = set()
        self._names = {"forward", "__call__"}  # every name in the code that has been reached
        self._namespaces: list[Any] = []  # classes and modules, whose entries count only if named
        self._suspects: dict[str, str] = {}  # by name: what cannot be watched, if the code uses it
        self._visit(cell, "", 0)
        self._visit_named_entries()
        used = sorted(self._names.intersection(self._suspects))
        self.unwatchable = self._suspects[used[0]] if used else None

    def _visit_named_entries(self) -> None:
        """An entry may be a function that names further entries."""
        done: set[tuple[Any, str]] = set()
        while True:
            named = {
                (space, name)
                for space in self._namespaces
                for name in self._names
                if name in vars(space)
            }
            if named == done:
                return
            for space, name in named - done:
                self.variables.append(Variable(space, name))
                self._visit(vars(space)[name], name, 1)
            done = named

    def _visit(self, x: Any, name: str, depth: int) -> None:
        if isinstance(x, PLAIN):
            return
        owner = (
            getattr(x, "__self__", None) if callable(x) and not isinstance(x, nn.Module) else None
        )
        if isinstance(x, _GENERATORS) or isinstance(owner, _GENERATORS):
            self._suspects[name] = f"takes values from {name}, which has a state of its own"
            self.generators.append(x if isinstance(x, _GENERATORS) else owner)
        elif isinstance(x, logging.Logger):
            self._suspects[name] = "writes to a log"
        elif isinstance(x, ModuleType) and x.__name__ in _OUTSIDE_WORLD:
            self._suspects[name] = f"uses the module {x.__name__}"
        elif isinstance(x, Tensor):
            self.tensors[id(x)] = x
        elif id(x) not in self._seen and depth <= DEEPEST:
            self._seen.add(id(x))
            self._look_into(x, name, depth)

    def _look_into(self, x: Any, name: str, depth: int) -> None:
        if isinstance(x, np.ndarray):
            self.arrays += [x] if x.size <= MOST_ITEMS else []
        elif isinstance(x, dict | list | set | deque | tuple):
            self._look_into_container(x, name, depth)
        elif isinstance(x, FunctionType):
            self._look_into_function(x, depth)
        elif isinstance(x, MethodType):
            self._visit(x.__func__, name, depth)
            self._visit(x.__self__, name, depth + 1)
        elif isinstance(x, property | staticmethod | classmethod | partial):
            parts = ("fget", "__func__", "func", "args", "keywords")
            self._visit(tuple(getattr(x, part, None) for part in parts), name, depth)
        elif isinstance(x, ModuleType):
            if x is np:
                self._suspects["random"] = "uses the module numpy.random"
            self._namespaces += [] if _is_library(x.__name__) else [x]
        elif isinstance(x, type):
            self._namespaces += [kind for kind in x.__mro__ if not _is_library(kind.__module__)]
        elif isinstance(x, LazyModuleMixin):
            self.lazy.append(x)  # its first call rebuilds it, which must not be undone
        elif isinstance(x, nn.Module):
            self.modules.append(x)
            if isinstance(x, torch.jit.ScriptModule):
                self._suspects["forward"] = "is in TorchScript"
            self._visit(type(x), name, 0)
            self._visit(vars(x), name, 0)
        else:
            self._visit(type(x), name, depth)
            self._visit(getattr(x, "__dict__", None), name, depth + 1)
            slots = [vars(kind).get("__slots__", ()) for kind in type(x).__mro__]
            for slot in {slot for own in slots if not isinstance(own, str) for slot in own}:
                self.variables.append(Variable(x, slot))
                self._visit(getattr(x, slot, None), slot, depth + 1)

    def _look_into_container(self, x: Any, name: str, depth: int) -> None:
        if len(x) > MOST_ITEMS:
            self.long.append(x)
            return
        if not isinstance(x, tuple):
            self.containers.append(x)
        for key, item in x.items() if isinstance(x, dict) else ((name, item) for item in x):
            self._visit(item, key if isinstance(key, str) else name, depth + 1)

    def _look_into_function(self, function: FunctionType, depth: int) -> None:
        self._visit(getattr(function, "__wrapped__", None), "", depth)
        if _is_library(function.__module__ or ""):
            return
        names = _names_in(function.__code__)
        self._names |= {*names.all, *function.__code__.co_freevars}
        for name in names.globals.intersection(function.__globals__):
            self.variables.append(Variable(function.__globals__, name))
            self._visit(function.__globals__[name], name, 1)
        for name in names.imports:
            self._visit(sys.modules.get(name), name, 1)
        for name, verb in (("print", "prints"), ("open", "opens a file")):
            if name in names.globals and name not in function.__globals__:
                self._suspects[name] = verb
        self._visit(vars(function), "", depth)
        cells: Iterable[CellType] = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            self.variables.append(Variable(cell, name))
            self._visit(next(iter(self.variables[-1])), name, 1)
        self._visit(function.__defaults__, "", depth)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


class _Names(NamedTuple):
    all: frozenset[str]  # attributes too
    globals: frozenset[str]
    imports: frozenset[str]


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    def arguments_of(operation: str) -> frozenset[str]:
        return frozenset(i.argval for i in dis.get_instructions(code) if operation in i.opname)

    own = _Names(frozenset(code.co_names), arguments_of("_GLOBAL"), arguments_of("IMPORT_NAME"))
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return _Names(*(frozenset().union(*group) for group in zip(own, *inner, strict=True)))
