"""Recognising that a device has run out of memory."""

import torch

# Only torch's own allocator raises OutOfMemoryError. The CUDA driver's failure arrives as an
# AcceleratorError, and those of cuBLAS, cuDNN, MPS and the CPU as a RuntimeError.
SIGNS = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "allocate memory", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in SIGNS)
