"""What the kernels need to know of this processor and its operating system."""

import ctypes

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
CACHED_WEIGHTS = 600 << 10  # bytes of weights that stay in one core's cache beside the rest

LIBRARIES = ctypes.CDLL(torch._C.__file__)  # finds the symbols of all that torch links to


def function(name: str) -> int:
    """The address of a function of the C library or of torch's OpenMP, or 0 if there is none."""
    return ctypes.cast(getattr(LIBRARIES, name, 0), ctypes.c_void_p).value or 0
