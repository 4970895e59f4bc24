"""A plain cell's state may be a tensor, or tuples, lists, dictionaries and dataclasses of them."""

from collections.abc import Callable, Hashable, Iterable
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor


def _parts(nested: Any) -> dict[Any, Any] | None:
    """A dictionary's or a dataclass's parts by name, in an order that depends on nothing else."""
    if isinstance(nested, dict):
        return {key: nested[key] for key in sorted(nested, key=str)}
    if is_dataclass(nested):
        return {field.name: getattr(nested, field.name) for field in fields(nested)}
    return None


def leaves(nested: Any) -> list[Any]:
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, tuple | list):
        return [leaf for item in nested for leaf in leaves(item)]
    parts = _parts(nested)
    return [nested] if parts is None else leaves(list(parts.values()))


def first_leaf(nested: Any) -> Any:
    """The first as the cell wrote them."""
    if isinstance(nested, Tensor):
        return nested
    if isinstance(nested, dict):
        return first_leaf(list(nested.values()))
    return first_leaf(nested[0]) if isinstance(nested, tuple | list) else leaves(nested)[0]


def tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, Tensor)]


def mapped(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """The same structure, with the function's result in place of each tensor."""
    if isinstance(nested, Tensor):
        return function(nested)
    if isinstance(nested, tuple | list):
        items = [mapped(function, item) for item in nested]
        is_named = hasattr(type(nested), "_fields")
        return type(nested)(*items) if is_named else type(nested)(items)
    parts = _parts(nested)
    if parts is None:
        return nested
    new = type(nested)(nested) if isinstance(nested, dict) else copy(nested)
    for key, part in parts.items():
        if isinstance(new, dict):
            new[key] = mapped(function, part)
        else:
            object.__setattr__(new, key, mapped(function, part))  # even if it is frozen
    return new


def refilled(nested: Any, new: Iterable[Tensor]) -> Any:
    remaining = iter(new)
    return mapped(lambda _: next(remaining), nested)


def outline(nested: Any) -> Hashable:
    """The structure alone. Lists and all kinds of tuple count as the same."""
    if isinstance(nested, Tensor):
        return "tensor"
    if isinstance(nested, tuple | list):
        return tuple(map(outline, nested))
    parts = _parts(nested)
    return "other" if parts is None else tuple([(key, outline(x)) for key, x in parts.items()])
