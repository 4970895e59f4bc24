"""Whether a layer's written code is still the code that the tests prove equal to torch's kernel.

No sample of inputs could show that an edit is harmless, so every edit but a comment counts as one.
After you change a layer for good, `pytest tests/models/test_edits.py` prints its new entry here.
"""

import hashlib
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

PROVEN = {
    "average_pool": "d99d7d6e",
    "average_pool_backward": "b24a2384",
    "batch_norm": "b206c6c2",
    "batch_norm_backward": "8704a1c8",
    "convolution": "46709580",
    "convolution_backward": "d4126d7e",
    "cross_entropy": "3508916c",
    "cross_entropy_backward": "7a58cd51",
    "dropout": "5650d1d8",
    "dropout_backward": "5e422567",
    "elu": "ea7173d7",
    "elu_backward": "22e88940",
    "embedding": "36f77878",
    "embedding_backward": "b2c58647",
    "leaky_relu": "208cb50f",
    "leaky_relu_backward": "0f72f3e2",
    "linear": "ecf5d85e",
    "linear_backward": "69d77d41",
    "max_pool": "67e1f417",
    "max_pool_backward": "adb091db",
    "relu": "5ffdb424",
    "relu_backward": "edf12f5a",
    "sigmoid": "69e84763",
    "sigmoid_backward": "665b7b45",
    "squared_error": "6fe077f8",
    "squared_error_backward": "73d83ed9",
    "tanh": "c5e5338c",
    "tanh_backward": "9fb9b3d9",
}


class Written:
    """A function with the helpers and the global names that it uses, as they were on import."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = getattr(function, "__name__", repr(function))
        self._codes: dict[FunctionType, CodeType] = {}
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        text = "\n".join(self._read(function))
        self.fingerprint = hashlib.sha256(text.encode()).hexdigest()[:8]

    def _read(self, function: Callable[..., Any]) -> Iterator[str]:
        """Its lines and its helpers', without comments."""
        if not isinstance(function, FunctionType) or function in self._codes:
            return
        self._codes[function] = function.__code__
        try:
            lines, _ = inspect.getsourcelines(function)
        except OSError:  # typed at a prompt
            lines = []
        yield from filter(None, (line.partition("#")[0].rstrip() for line in lines))
        for name in sorted(function.__globals__.keys() & _names(function.__code__)):
            value = function.__globals__[name]
            self._globals.append((function.__globals__, name, value))
            if isinstance(value, FunctionType):
                yield from self._read(value)
            else:
                yield f"{name} = {getattr(value, '__name__', value)}"

    def is_edited(self) -> bool:
        """In its file, or since the import, as a notebook that reloads its modules does."""
        if PROVEN.get(self.name) != self.fingerprint:
            return True
        for function, code in self._codes.items():
            if function.__code__ is not code:
                return True
        return any(names.get(name) is not value for names, name, value in self._globals)


def _names(code: CodeType) -> set[str]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*inner)
