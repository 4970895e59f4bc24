"""Runs the time loop on torch's own OpenMP threads, so that no second pool competes with them."""

import ctypes
from array import array
from functools import cache

import torch

from handgrad.compiler.cpu import machine
from handgrad.compiler.cpu.jit import compiled
from handgrad.compiler.cpu.time_loop import time_loop

FUNCTIONS = tuple(
    map(machine.function, ("omp_get_thread_num", "omp_get_num_threads", "sched_yield"))
)
_PARALLEL = machine.function("GOMP_parallel")
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_uint
_in_parallel = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _COUNT, _COUNT)(_PARALLEL)
_Loop = ctypes.CFUNCTYPE(None, _POINTER)


POSSIBLE = bool(_PARALLEL and all(FUNCTIONS))


@cache
def _loop() -> "ctypes._CFunctionType":
    return _Loop(compiled(time_loop, announce="the time loop"))


def run(call: "array[int]", alone: int) -> None:
    if alone:
        _loop()(call.buffer_info()[0])
    else:  # always the whole pool: OpenMP ends the threads that a smaller team leaves out
        _in_parallel(_loop(), call.buffer_info()[0], torch.get_num_threads(), 0)
