"""Control over the cache of a Numba `CFunc`, which has a public method only to turn it on."""

from collections.abc import Callable
from typing import Any


def clear_cache(kernel: Any) -> None:
    """Forget what is on disk for this kernel. A damaged file would make every later run fail."""
    kernel._cache.flush()


def on_cache_miss(kernel: Any, callback: Callable[[], None]) -> None:
    """Call `callback` before the kernel is compiled, but not if it is loaded from the cache.

    Compiling takes seconds, so the user is told. Numba's `cache_hits` tells only afterwards.
    """
    compile_uncached = kernel._compile_uncached

    def announced() -> Any:
        callback()
        return compile_uncached()

    kernel._compile_uncached = announced
