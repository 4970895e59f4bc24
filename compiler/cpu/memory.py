"""Memory for the time loops. Fresh memory costs a page fault every 4 KB, and giving it back costs
too: together, often more than the arithmetic that fills it.
"""

import ctypes
import mmap
import sys
from threading import Lock

from torch import Tensor, UntypedStorage

from handgrad.compiler.cpu.machine import LIBRARIES
from handgrad.private_apis.torch_autograd import is_unused

LARGE = 4 << 20  # bytes from which a tensor asks for huge pages, as NumPy's arrays do
LEAST_REUSED, MOST_REUSED = 64 << 10, 256 << 20  # bytes: for one buffer, and for all together

_reused: list[UntypedStorage] = []
_lock = Lock()


def fresh(like: Tensor, *shape: int) -> Tensor:
    """For a result, which the caller owns."""
    tensor = like.new_empty(shape)
    if tensor.nbytes >= LARGE and sys.platform == "linux":
        start = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        LIBRARIES.madvise(start, ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor


def workspace(like: Tensor, size: int) -> Tensor:
    """For the engine's own use: memory from an earlier call, if no tensor refers to it any more."""
    needed = size * like.itemsize
    if not LEAST_REUSED <= needed <= MOST_REUSED:
        return fresh(like, size)
    with _lock:
        fitting = [s for s in _reused if needed <= s.nbytes() <= 2 * needed and is_unused(s)]
        if fitting:
            return like.new_empty(0).set_(min(fitting, key=len), 0, (size,), (1,))
        # The sizes have changed, so what is idle would only add to the peak.
        _reused[:] = [storage for storage in _reused if not is_unused(storage)]
        tensor = fresh(like, size)
        if needed + sum(map(len, _reused)) <= MOST_REUSED and len(_reused) < 32:
            _reused.append(tensor.untyped_storage())
        return tensor


def release() -> None:
    """Give back the memory that is waiting to be used again."""
    with _lock:
        _reused.clear()
