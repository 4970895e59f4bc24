"""Compiling with Numba, and keeping the results on disk."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, sigutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic, register_jitable

from handgrad.compiler.cpu.machine import FEATURES
from handgrad.private_apis.numba_cache import clear_cache, on_cache_miss

OPTIONS = {"error_model": "numpy", "_nrt": False}  # nothing raises, and nothing is allocated
_SOURCES = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
_BASE = hashlib.sha256(_SOURCES + FEATURES.encode()).hexdigest()
_LOADED: list[CFunc] = []  # an address is good only while its CFunc lives

helper: Callable[[Any], Any] = register_jitable(**OPTIONS)
"""For a function that kernels call."""


def digest(key: object) -> int:
    return int(hashlib.sha256(f"{_BASE} {key!r}".encode()).hexdigest()[:15], 16)


def compiled(function: Any, key: object = None, announce: str | None = None) -> int:
    """The address of `function`, compiled for int64 arguments, or loaded if it was before.

    Numba's cache sees edits only to the function's own file. So the name that it is cached under
    covers every file here, the processor, and `key`: whatever else the code depends on.
    """
    function.__qualname__ = f"{function.__name__}_{digest(key):x}"
    kernel = _uncompiled(function, announce)
    with suppress(RuntimeError):  # raised when there is no folder to write to
        kernel.enable_caching()
    try:
        kernel.compile()
    except Exception:  # a damaged cache can raise anything; any other error will come again
        with suppress(OSError):
            clear_cache(kernel)
        kernel = _uncompiled(function, announce)
        kernel.compile()
    _LOADED.append(kernel)
    return kernel.address


def _uncompiled(function: Any, announce: str | None) -> CFunc:
    signature = sigutils.normalize_signature(
        types.void(*[types.int64] * function.__code__.co_argcount)
    )
    kernel = CFunc(function, signature, locals={}, options=OPTIONS)
    if announce:
        message = f"handgrad: compiling {announce} for this CPU, once"
        on_cache_miss(kernel, lambda: print(message, file=sys.stderr, flush=True))
    return kernel


def emitted(emit: Callable[..., Any]) -> Any:
    """Lets a kernel call `emit(builder, constant, *values)` as `emit(constant, (values...))`.

    The constant must be an integer known at compile time. The values are integers too.
    """

    def typed(_: Any, constant: Any, values: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, given: Any) -> Any:
            pairs = zip(cgutils.unpack_tuple(builder, given[1]), values, strict=True)
            integers = [context.cast(builder, value, kind, types.int64) for value, kind in pairs]
            return emit(builder, constant.literal_value, *integers) or cgutils.intp_t(0)

        if isinstance(constant, types.IntegerLiteral):
            return types.int64(constant, values), generate
        return None

    return intrinsic(prefer_literal=True)(typed)
