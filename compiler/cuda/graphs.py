"""Replays a loop of small kernels as one CUDA graph, to save the cost of launching each."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from threading import Lock
from typing import Any, NamedTuple

import torch

MOST_GRAPHS = 8  # each holds a copy of its inputs and outputs


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: Sequence[Any]


_seen: OrderedDict[Hashable, Captured | None] = OrderedDict()
_lock = Lock()


def replayed(key: Hashable, function: Callable[..., Sequence[Any]], *inputs: Any) -> Sequence[Any]:
    """`function(*inputs)`, for tensors or None. `key` is all else that it depends on.

    The first call with a key runs as it is, which compiles the kernels. The second is captured.
    """
    if not inputs[0].is_cuda or torch.cuda.is_current_stream_capturing():
        return function(*inputs)
    shapes = tuple(None if x is None else (x.shape, x.dtype, x.device) for x in inputs)
    key = key, shapes, torch.cuda.current_stream(), torch.is_inference_mode_enabled()
    with _lock:
        if key not in _seen:
            _seen[key] = None
            if len(_seen) > MOST_GRAPHS:
                _seen.popitem(last=False)
            return function(*inputs)
        _seen.move_to_end(key)
        captured = _seen[key] = _seen[key] or _capture(function, inputs)
        for fixed, given in zip(captured.inputs, inputs, strict=True):
            if given is not None:
                fixed.copy_(given.detach())
        captured.graph.replay()
        return [None if x is None else x.clone() for x in captured.outputs]


def _capture(function: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> Captured:
    graph, fixed = (
        torch.cuda.CUDAGraph(),
        [None if x is None else x.detach().clone() for x in inputs],
    )
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = function(*fixed)
    return Captured(graph, fixed, outputs)
