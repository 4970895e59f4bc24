"""What the kernels need to know of this processor and its operating system."""

import ctypes
import mmap
import sys

import torch
from llvmlite import binding
from numba import config

FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()
VECTOR_BITS = 512 if "+avx512f" in FEATURES else 256 if "+avx" in FEATURES else 128
REGISTERS = 32 if "+avx512f" in FEATURES or "+neon" in FEATURES else 16

# A tile of a matrix product is this many rows by this many vectors, all held in registers.
TILE_ROWS = 6
TILE_VECTORS = 4 if REGISTERS == 32 else 2

CACHE_LINE = 64  # bytes
HUGE_PAGE = 2 << 20

_torch = ctypes.CDLL(torch._C.__file__)  # finds the symbols of every library that torch links to


def function(name: str) -> int:
    """The address of a function of the C library or of torch's OpenMP, or 0 if there is none."""
    return ctypes.cast(getattr(_torch, name, None), ctypes.c_void_p).value or 0


def empty(*shape: int, like: torch.Tensor) -> torch.Tensor:
    """Fresh memory costs a page fault every 4 KB, which can take longer than the arithmetic that
    fills it. So a large tensor asks for huge pages, as NumPy's arrays do.
    """
    tensor = like.new_empty(shape)
    if tensor.nbytes >= 2 * HUGE_PAGE and sys.platform == "linux":
        start = ctypes.c_void_p(tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE)
        _torch.madvise(start, ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor
