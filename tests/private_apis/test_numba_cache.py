import runpy
import sys
from pathlib import Path

from numba import types
from numba.core.ccallback import CFunc

from handgrad.private_apis.numba_cache import clear_cache, on_cache_miss


def test_only_a_real_compilation_is_announced_and_the_cache_can_be_cleared(monkeypatch):
    Path("doubling.py").write_text("def double(x):\n    return 2 * x\n")
    function = runpy.run_path(str(Path("doubling.py").resolve()), run_name="doubling")["double"]
    monkeypatch.setitem(sys.modules, "doubling", sys.modules[__name__])
    misses = []

    def compile_it():
        kernel = CFunc(function, ((types.int64,), types.int64), locals={}, options={})
        on_cache_miss(kernel, lambda: misses.append("compiled"))
        kernel.enable_caching()
        kernel.compile()
        assert kernel.ctypes(4) == 8
        return kernel

    compile_it()
    loaded = compile_it()
    assert len(misses) == 1
    clear_cache(loaded)
    compile_it()
    assert len(misses) == 2
