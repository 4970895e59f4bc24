"""Things by stable names, which configurations and checkpoints use instead of import paths."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import nn

from handgrad.errors import UserError, choose

T = TypeVar("T")
Builder = TypeVar("Builder", bound=Callable[..., Any])


class Registry(Generic[T]):
    """Any file in `package` adds a name with the `register` decorator."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind, self.package = kind, package
        self.builders: dict[str, Callable[..., T]] = {}

    def register(self, name: str) -> Callable[[Builder], Builder]:
        def add(builder: Builder) -> Builder:
            self.builders[name] = builder
            return builder

        return add

    def find(self, name: str) -> Callable[..., T]:
        for module in pkgutil.iter_modules(importlib.import_module(self.package).__path__):
            importlib.import_module(f"{self.package}.{module.name}")
        return choose(self.kind, name, self.builders)


def call(what: str, builder: Callable[..., T], options: dict[str, Any]) -> T:
    try:
        inspect.signature(builder).bind(**options)
    except TypeError as error:
        raise UserError(f"the settings of {what} do not fit it: {error}") from None
    return builder(**options)


MODELS: Registry[nn.Module] = Registry("model", "handgrad.models")
"""`build_model` calls these with a YAML file's keys, and `data_shape` or any of its fields."""
