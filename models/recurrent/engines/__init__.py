"""The engines that run a cell through time, and the choice between them."""

import warnings

import torch
from torch import Tensor

from handgrad.errors import UserError, unknown
from handgrad.models.hand_derived import refuse_transforms, under_transform
from handgrad.models.recurrent.engines import autograd, bridge, guard, manual
from handgrad.models.recurrent.engines.job import Engine, Job, Operands
from handgrad.models.recurrent.equations import Equations

ENGINES = ("auto", "autograd", "manual")


def run(job: Job, operands: Operands) -> tuple[str, Tensor, tuple[Tensor, ...]]:
    """The name of the engine that ran, h for every row, and the final states."""
    dtype = _result_dtype(operands)
    name, engine = _choose(job, operands)
    working = torch.promote_types(dtype, torch.float32)  # half precision drifts over many steps
    if working != dtype:
        operands = operands.map(lambda tensor: tensor.to(working))
    with bridge.without_autocast(operands.x.device):
        output, final, _ = (
            bridge.run(engine, job, operands) if engine else autograd.run(job, operands)
        )
    if working != dtype:
        output, final = output.to(dtype), tuple(state.to(dtype) for state in final)
    return name, output, final


def available(equations: Equations, device: torch.device) -> list[str]:
    """The engines that can be asked for by name, for this cell on this device."""
    return ["autograd"] if equations.step_backward is None else ["autograd", "manual"]


def _result_dtype(operands: Operands) -> torch.dtype:
    """The weights' dtype or autocast's, after checking that all the operands agree."""
    device, dtype = operands.W_hh.device, operands.W_hh.dtype
    autocast = bridge.autocasting(device) and dtype != torch.float64
    for tensor in operands.flat():
        if tensor is None:
            continue
        if tensor.device != device:
            raise RuntimeError(f"expected input and state on device {device}, got {tensor.device}")
        if tensor.dtype != dtype and not (autocast and tensor.is_floating_point()):
            raise RuntimeError(f"expected input and state of dtype {dtype}, got {tensor.dtype}")
    return torch.get_autocast_dtype(device.type) if autocast else dtype


def _choose(job: Job, operands: Operands) -> tuple[str, Engine | None]:
    """An engine with its own backward pass, or None for autograd. Only `auto` may fall back."""
    asked, equations = job.engine, job.equations
    if asked not in ENGINES:
        raise unknown("engine", asked, ENGINES)
    if asked == "autograd":
        return "autograd", None
    if asked == "auto" and (equations.step_backward is None or under_transform()):
        return "autograd", None
    if equations.step_backward is None:
        raise UserError(f"engine={asked!r} needs a step_backward: add it, or use engine='autograd'")
    refuse_transforms(asked)
    if problem := guard.disagreement(equations):
        stale = f"step_backward does not match step: {problem}"
        if asked != "auto":
            raise UserError(f"{stale}. Correct it, or use engine='autograd'")
        warnings.warn(f"{stale}. Using engine='autograd' instead", stacklevel=1)
        return "autograd", None
    if asked == "auto" and job.steps.count == 1:  # nothing to gain from a loop of one step
        return "autograd", None
    return "manual", manual
