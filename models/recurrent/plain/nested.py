"""A plain cell's state may be a tensor, or tuples, lists and dictionaries of tensors."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor


def leaves(nested: Any) -> list[Any]:
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, tuple | list):
        return [leaf for item in nested for leaf in leaves(item)]
    return leaves(list(nested.values())) if isinstance(nested, dict) else [nested]


def first_leaf(nested: Any) -> Any:
    if isinstance(nested, Tensor):
        return nested
    return first_leaf(nested[0]) if isinstance(nested, tuple | list) else leaves(nested)[0]


def tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, Tensor)]


def mapped(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """The same structure, with the function's result in place of each tensor."""
    if isinstance(nested, Tensor):
        return function(nested)
    if isinstance(nested, dict):
        return {key: mapped(function, item) for key, item in nested.items()}
    if isinstance(nested, tuple | list):
        items = [mapped(function, item) for item in nested]
        is_named = hasattr(type(nested), "_fields")
        return type(nested)(*items) if is_named else type(nested)(items)
    return nested


def refilled(nested: Any, new: Iterable[Tensor]) -> Any:
    remaining = iter(new)
    return mapped(lambda _: next(remaining), nested)


def outline(nested: Any) -> Hashable:
    """The structure alone. Lists and all kinds of tuple count as the same."""
    if isinstance(nested, dict):
        return tuple([(key, outline(item)) for key, item in nested.items()])
    return tuple(map(outline, nested)) if isinstance(nested, tuple | list) else "leaf"
