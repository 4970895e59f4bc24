"""Time, memory and the machine's peak speed."""

import ctypes
import gc
import os
import platform
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from torch.profiler import ProfilerActivity, profile

from handgrad.compiler.cpu import machine, matrices, memory
from handgrad.private_apis.torch_profiler import allocated_bytes

Work = Callable[[], object]


def interleaved(
    works: Mapping[str, Work], device: torch.device, seconds: float
) -> dict[str, float]:
    """The median time of each function, over at least five rounds and at least `seconds` in all.

    The functions take turns, so that a change in the machine's speed affects them all alike.
    """
    times: dict[str, list[float]] = {name: [] for name in works}
    for work in works.values():
        work()  # compiles, and warms the allocator
    rounds, deadline = 0, perf_counter() + seconds
    while rounds < 5 or perf_counter() < deadline:
        for name, work in works.items():
            _wait_for(device)
            started = perf_counter()
            work()
            _wait_for(device)
            times[name].append(perf_counter() - started)
        rounds += 1
    return {name: median(values) for name, values in times.items()}


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most memory that `work` holds at once through torch's allocator, which oneDNN uses."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
    memory.release()  # so that handgrad's reused buffers count
    gc.collect()
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        work()
    return max(accumulate(allocated_bytes(profiler)))


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The most floating-point operations a second that a large matrix product reaches.

    That is torch's product or, on a CPU, handgrad's own on data that stays in the cache.
    """
    size = 1024 if device.type == "cpu" else 8192
    a = torch.randn(size, size, device=device, dtype=dtype)
    times = interleaved({"product": lambda: a @ a}, device, seconds=0.3)
    rates = [2 * size**3 / times["product"]]
    if device.type == "cpu":
        rates += [_cached_product_rate(max(32, 8 * dtype.itemsize)) for _ in range(10)]
    return max(rates)


def _cached_product_rate(bits: int) -> float:
    """The rate of handgrad's product kernel, when strides of 0 make it reuse a few numbers."""
    product = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 14)(matrices.kernels(bits).product)
    rows = 40_000 * machine.TILE_ROWS
    depth = 128
    columns = machine.TILE_VECTORS * machine.VECTOR_BITS // bits

    def run(_: int) -> None:
        space = torch.ones(2 * depth * columns, dtype=getattr(torch, f"float{bits}"))
        # The kernel computes c = a b. It counts addresses in numbers, not in bytes.
        a = b = space.data_ptr() * 8 // bits
        c = b + depth * columns
        product(c, 0, 0, 0, a, 0, 1, b, columns, 0, rows, columns, depth, 0)

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        started = perf_counter()
        list(pool.map(run, range(threads)))
        return threads * 2 * rows * columns * depth / (perf_counter() - started)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    cores = f"{torch.get_num_threads()} threads, {machine.VECTOR_BITS}-bit vectors"
    return f"{_processor_name()}, {cores}, torch {torch.__version__}"


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    if info.exists():
        for line in info.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(": ")[2]
    return platform.processor()
