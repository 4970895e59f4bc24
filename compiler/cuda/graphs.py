"""Captures work as a CUDA graph, which launches all its kernels for the cost of one."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def stream_of(tensor: Tensor) -> torch.cuda.Stream | None:
    """Where the tensor's work is queued. Without a stream there are no graphs."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


@torch.inference_mode(False)  # or torch's own buffers for graphs could be used in no other mode
@torch.no_grad()
def capture(work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Do the work once, which compiles its kernels, and then capture it without doing it.

    The results are the graph, and the tensors that each replay fills.
    `torch.cuda.graph` would wait for the GPU, and empty the memory cache.
    """
    stream, current = _capture_stream(torch.cuda.current_device()), torch.cuda.current_stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        work()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            filled = work()
        finally:
            graph.capture_end()
    current.wait_stream(stream)
    return graph, filled
