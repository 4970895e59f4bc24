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

from handgrad.models.recurrent.engines.cuda import functions, kernels
from handgrad.models.recurrent.engines.cuda.graphs import replayed
from handgrad.models.recurrent.engines.job import Job
from handgrad.models.recurrent.engines.program import Programs

ON_CHIP = 128 << 10  # the most bytes of W_hh to try to keep in shared memory
LEAST_TILE = 16  # what tl.dot needs


class Form(NamedTuple):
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

_too_large: set[Form] = set()


def through_time(
    job: Job,
    is_backward: bool,
    keep: bool,
    loop: Callable[..., Any],
    W_hh: Tensor,
    *tensors: Tensor | None,
) -> Any:
    """Calls `loop(launch, persistent, W_hh, *tensors)` in the fastest form that fits."""
    assert job.programs is not None
    gates, h_size = len(job.equations.gates), W_hh.shape[1]
    hidden = len(W_hh) // gates
    form = Form(job.programs, is_backward, keep, hidden, job.dtype, persistent=True)
    offsets = _offsets(job, W_hh.device)

    def run(form: Form, offsets: Tensor, *tensors: Tensor | None) -> Any:
        return loop(partial(_launch, form, job, offsets), form.persistent, *tensors)

    _announce()
    on_chip = gates * form.constants()["UNITS"] ** 2 * job.dtype.itemsize
    with torch.cuda.device_of(W_hh):
        if h_size == hidden and on_chip <= ON_CHIP and form not in _too_large:
            try:
                return run(form, offsets, W_hh, *tensors)
            except OutOfResources:  # raised before the kernel starts
                _too_large.add(form)
        form = form._replace(persistent=False)
        if not job.steps.equal:  # such lengths seldom come twice
            return run(form, offsets, W_hh, *tensors)
        key = form, job.steps.count, job.recorder is None
        return replayed(key, partial(run, form), offsets, W_hh, *tensors)


def _launch(
    form: Form, job: Job, offsets: Tensor, *tensors: Tensor | None, first: int, last: int
) -> None:
    constants, steps = form.constants(), job.steps
    running = int(steps.batch_sizes[first])
    grid = triton.cdiv(running, constants["ROWS"]), triton.cdiv(form.hidden, constants["UNITS"])
    plane = (steps.batch + int(steps.starts[-1])) * form.hidden
    kernel = kernels.backward if form.is_backward else kernels.forward
    kernel[grid](
        *tensors,
        offsets,
        first,
        last,
        steps.batch,
        form.hidden,
        plane,
        **constants,
        **form.options(),
    )


def _offsets(job: Job, device: torch.device) -> Tensor:
    steps = job.steps
    if steps.equal:  # made on the device, so the host need not wait for a copy
        return torch.arange(0, (steps.count + 2) * steps.batch, steps.batch, device=device)
    return torch.from_numpy(np.append(0, steps.batch + steps.starts)).to(device, non_blocking=True)


@cache
def _announce() -> None:
    print("handgrad: compiling Triton kernels, or loading them from its cache", file=sys.stderr)
