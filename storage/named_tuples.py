"""A checkpoint holds no class of the user's, so a state's named tuples are stored as plain ones."""

from typing import Any


def has_names(state: Any) -> bool:
    if isinstance(state, dict):
        return any(map(has_names, state.values()))
    if isinstance(state, tuple | list):
        return hasattr(state, "_fields") or any(map(has_names, state))
    return False


def without_names(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: without_names(part) for key, part in state.items()}
    if isinstance(state, tuple | list):
        parts = map(without_names, state)
        return tuple(parts) if isinstance(state, tuple) else list(parts)
    return state


def named_like(example: Any, stored: Any) -> Any:
    """The way back, given any other state of the same model."""
    if isinstance(example, dict):
        return {key: named_like(example[key], part) for key, part in stored.items()}
    if isinstance(example, tuple | list):
        parts = map(named_like, example, stored)
        return type(example)(*parts) if hasattr(example, "_fields") else type(example)(parts)
    return stored
