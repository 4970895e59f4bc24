"""Which engine runs a call. Only `auto` may fall back: a named engine runs or raises."""

import warnings
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from handgrad.compiler.back_ends import NOT_READY, unsupported
from handgrad.errors import UserError, unknown
from handgrad.models.hand_derived import refuse_transforms, under_transform
from handgrad.models.recurrent.engines import compiled, manual
from handgrad.models.recurrent.engines.call import Engine, Operands, Programs
from handgrad.models.recurrent.engines.guard import Verdict, examine
from handgrad.models.recurrent.equations import Equations

ENGINES = ("auto", "autograd", "manual", "compiled")


class Choice(NamedTuple):
    name: str
    engine: Engine | None = None  # None where autograd finds the gradients
    programs: Programs | None = None
    version: Hashable = None  # of the cell


AUTOGRAD = Choice("autograd")


def choose(asked: str, equations: Equations, operands: Operands, steps: int) -> Choice:
    if asked not in ENGINES:
        raise unknown("engine", asked, ENGINES)
    if asked == "autograd" or (asked == "auto" and under_transform()):
        return AUTOGRAD
    if asked != "auto":
        refuse_transforms(asked)
    verdict, x = examine(equations), operands.x
    obstacle = "the weights are complex" if x.is_complex() else verdict.needs_autograd
    if verdict.stale:
        obstacle = f"step_backward does not match step: {verdict.stale}"
    if asked == "manual" and equations.step_backward is None:
        obstacle = "the cell has no step_backward"
    if asked != "auto":
        if obstacle:
            raise UserError(f"engine={asked!r} cannot run, as {obstacle}. Use engine='autograd'")
        if asked == "manual":
            return Choice("manual", manual, None, verdict.version)
        if obstacle := _not_compilable(verdict, x.device, operands):
            raise UserError(f"engine='compiled' cannot run {obstacle}. Use engine='auto'")
    elif obstacle:
        if verdict.stale:
            warnings.warn(f"{obstacle}. Using engine='autograd' instead", stacklevel=1)
        return AUTOGRAD
    elif _not_compilable(verdict, x.device, operands) or (steps == 1 and not x.is_cpu):
        return without_kernels(asked, equations, steps, verdict.version)
    assert isinstance(verdict.programs, Programs)
    engine = compiled if x.shape[0] else None  # without rows, there is nothing to compile
    return Choice("compiled", engine, verdict.programs, verdict.version)


def without_kernels(asked: str, equations: Equations, steps: int, version: Hashable) -> Choice:
    if asked == "compiled":
        raise UserError(f"engine='compiled' cannot run {NOT_READY}. Use engine='auto'")
    if steps > 1 and equations.step_backward is not None:
        return Choice("manual", manual, None, version)
    return AUTOGRAD


def available(equations: Equations, device: torch.device) -> list[str]:
    """The engines that can be asked for by name, for this cell on this device."""
    verdict = examine(equations)
    if verdict.needs_autograd:
        return ["autograd"]
    names = ["autograd"]
    if equations.step_backward is not None:
        names.append("manual")
    if not _not_compilable(verdict, device):
        names.append("compiled")
    return names


def _not_compilable(
    verdict: Verdict, device: torch.device, operands: Operands | None = None
) -> str | None:
    if isinstance(verdict.programs, str):
        return f"a cell that {verdict.programs}"
    if where := unsupported(device, operands.W_hh.dtype if operands else torch.float32):
        return where
    if operands and not {type(operands.x), type(operands.W_hh)} <= {Tensor, nn.Parameter}:
        return "on a subclass of Tensor"
    return None
