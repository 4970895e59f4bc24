"""Lightning modules that wrap any model, a run from start to end, its processes, and sweeps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from handgrad.training.classification import Classification
    from handgrad.training.language import LanguageModelling
    from handgrad.training.regression import Regression

__all__ = ["Classification", "LanguageModelling", "Regression"]

_FILES = {
    "Classification": "classification",
    "LanguageModelling": "language",
    "Regression": "regression",
}


def __getattr__(name: str) -> Any:
    """Import a task only when it is first used.

    Lightning takes seconds to import, and a mistyped setting should be reported before that.
    """
    if name not in _FILES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_FILES[name]}"), name)
