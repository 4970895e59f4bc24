"""Chooses between the persistent and the stepwise form of the kernels, and launches them."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources

from handgrad.compiler.cuda import functions, kernels
from handgrad.compiler.cuda.graphs import replayed
from handgrad.compiler.program import Programs
from handgrad.compiler.request import Request

ON_CHIP = 128 << 10  # the most bytes of W_hh to try to keep in shared memory
LEAST_TILE = 16  # what tl.dot needs


class KernelSpec(NamedTuple):
    """All that a compiled kernel depends on."""

    programs: Programs
    is_backward: bool
    keep: bool
    hidden: int
    dtype: torch.dtype
    persistent: bool

    def constants(self) -> dict[str, Any]:
        programs, units = self.programs, max(LEAST_TILE, triton.next_power_of_2(self.hidden))
        return {
            "STEP": (functions.step_backward if self.is_backward else functions.step)(programs),
            "GATES": len(programs.input_terms),
            "STATES": len(programs.states),
            "FIELDS": len(programs.states) + self.keep * len(programs.kept),
            "PARAMETERS": len(programs.parameters),
            "ROWS": LEAST_TILE if self.persistent else 4,
            "UNITS": units if self.persistent else min(units, 128),
            "PERSISTENT": self.persistent,
        }

    def options(self) -> dict[str, int]:
        return {"num_warps": 8 if self.persistent and self.hidden > 32 else 4, "num_stages": 1}


Launch = Callable[..., None]
"""Takes the kernel's tensors, and `first` and `last`."""

_too_large: set[KernelSpec] = set()


def through_time(
    request: Request,
    is_backward: bool,
    keep: bool,
    loop: Callable[..., Any],
    W_hh: Tensor,
    *tensors: Tensor | None,
) -> Any:
    """Calls `loop(launch, persistent, W_hh, *tensors)` in the fastest form that fits."""
    gates, h_size = request.programs.gates, W_hh.shape[1]
    hidden = len(W_hh) // gates
    spec = KernelSpec(request.programs, is_backward, keep, hidden, request.dtype, persistent=True)
    offsets = _offsets(request, W_hh.device)

    def run(spec: KernelSpec, offsets: Tensor, *tensors: Tensor | None) -> Any:
        return loop(partial(_launch, spec, request, offsets), spec.persistent, *tensors)

    _announce()
    on_chip = gates * spec.constants()["UNITS"] ** 2 * request.dtype.itemsize
    with torch.cuda.device_of(W_hh):
        if h_size == hidden and on_chip <= ON_CHIP and spec not in _too_large:
            try:
                return run(spec, offsets, W_hh, *tensors)
            except OutOfResources:  # raised before the kernel starts
                _too_large.add(spec)
        spec = spec._replace(persistent=False)
        if not request.steps.equal:  # such lengths seldom come twice
            return run(spec, offsets, W_hh, *tensors)
        key = spec, request.steps.count, request.recorder is None
        return replayed(key, partial(run, spec), offsets, W_hh, *tensors)


def _launch(
    spec: KernelSpec,
    request: Request,
    offsets: Tensor,
    *tensors: Tensor | None,
    first: int,
    last: int,
) -> None:
    constants, steps = spec.constants(), request.steps
    running = int(steps.batch_sizes[first])
    grid = triton.cdiv(running, constants["ROWS"]), triton.cdiv(spec.hidden, constants["UNITS"])
    plane = (steps.batch + int(steps.starts[-1])) * spec.hidden
    kernel = kernels.backward if spec.is_backward else kernels.forward
    kernel[grid](
        *tensors,
        offsets,
        first,
        last,
        steps.batch,
        spec.hidden,
        plane,
        **constants,
        **spec.options(),
    )


def _offsets(request: Request, device: torch.device) -> Tensor:
    steps = request.steps
    if steps.equal:  # made on the device, so the host need not wait for a copy
        return torch.arange(0, (steps.count + 2) * steps.batch, steps.batch, device=device)
    return torch.from_numpy(np.append(0, steps.batch + steps.starts)).to(device, non_blocking=True)


@cache
def _announce() -> None:
    print("handgrad: compiling Triton kernels, or loading them from its cache", file=sys.stderr)
