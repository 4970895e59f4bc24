"""Examines each version of a cell once, before any engine trusts its `step_backward`."""

from collections.abc import Hashable
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from handgrad.compiler.own_graph import own_graph
from handgrad.errors import UserError
from handgrad.models.recurrent.engines.call import Programs
from handgrad.models.recurrent.engines.compiled import Recorded, record
from handgrad.models.recurrent.engines.self_contained import identity
from handgrad.models.recurrent.equations import Equations

SCALES = (0.1, 1.0, 3.0, 10.0, 100.0)  # one for each row, to reach clamps and other branches
UNIT_SCALE = SCALES.index(1.0)
UNITS = 64


class Verdict(NamedTuple):
    needs_autograd: str | None = None  # why no hand-derived engine can run the cell
    stale: str | None = None  # how step_backward differs from the derivative of step
    programs: Programs | str = ""  # for the compilers, or what they cannot compile
    version: Hashable = None


def examine(equations: Equations) -> Verdict:
    """Called at every call of a layer, since anything that the cell reads may have changed."""
    step = identity(equations.step)
    step_backward = identity(equations.step_backward) if equations.step_backward else ()
    if step is not None and step_backward is not None:
        return _examine_self_contained(equations, step, step_backward)
    return _examine(equations, *_version(equations))


@lru_cache(maxsize=256)
def _examine_self_contained(equations: Equations, *identities: Hashable) -> Verdict:
    """The identities are only the cache's key: while they stay the same, so does the verdict."""
    return _examine(equations, *_version(equations))


def _version(equations: Equations) -> tuple[Recorded, Hashable]:
    """What the two functions compute now: their programs, or else their results on a sample."""
    recorded = record(equations)
    return recorded, _sample_results(equations) if isinstance(recorded, str) else None


@lru_cache(maxsize=256)
@own_graph()
def _examine(equations: Equations, recorded: Recorded, sample: Hashable) -> Verdict:
    arguments = _made_up(equations.arguments, tuple(equations.parameters))
    incoming = _made_up(equations.incoming, ())
    with torch.random.fork_rng(devices=[]):  # step itself may draw random numbers
        if reason := _not_element_wise(equations, arguments):
            return Verdict(needs_autograd=reason)
        stale = _disagreement(equations, arguments, incoming) if equations.step_backward else None
    programs = recorded if isinstance(recorded, str) else Programs(*recorded)
    return Verdict(None, stale, programs, (recorded, sample))


def _made_up(names: tuple[str, ...], per_unit: tuple[str, ...]) -> dict[str, Tensor]:
    rows = _noise(len(names)).clone()  # a cell may edit its arguments in place
    return {
        name: noise[UNIT_SCALE] if name in per_unit else noise
        for name, noise in zip(names, rows, strict=True)
    }


@cache
@torch.inference_mode(False)
def _noise(count: int) -> Tensor:
    """(count, scales, units)"""
    generator = torch.Generator().manual_seed(count)
    scale = torch.tensor(SCALES, dtype=torch.float64, device="cpu")[:, None]
    return scale * torch.randn(count, len(SCALES), UNITS, generator=generator, device="cpu")


@own_graph()
def _sample_results(equations: Equations) -> Hashable:
    """Both functions' results for made-up arguments, bit for bit."""
    known = _made_up(equations.arguments + equations.incoming, tuple(equations.parameters))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            values = equations.forward(known)
            results = list(values.values())
            if equations.step_backward is not None:
                results += equations.backward(known | values).values()
            return tuple((x.requires_grad, x.numpy(force=True).tobytes()) for x in results)
        except Exception as error:  # `_examine` meets it again, and knows what it means
            return repr(error)


def _not_element_wise(equations: Equations, arguments: dict[str, Tensor]) -> str | None:
    """An element-wise step gives a corner of its results from that corner of its arguments."""
    corner = {name: x[1:, 1:] if x.dim() == 2 else x[1:] for name, x in arguments.items()}
    try:
        whole, part = equations.forward(arguments), equations.forward(corner)
    except RuntimeError:
        return "step works on one size, dtype or device only"
    if any(value.requires_grad for value in whole.values()):
        return "step uses a learned tensor that is not among the cell's `parameters`"
    if not all(_close(whole[name][1:, 1:], part[name]) for name in whole):
        return "step mixes units or examples, or draws random numbers"
    return None


def _disagreement(
    equations: Equations, arguments: dict[str, Tensor], incoming: dict[str, Tensor]
) -> str | None:
    arguments = {name: x.clone().requires_grad_() for name, x in arguments.items()}
    leaves = list(arguments.values())
    values = equations.forward(arguments)
    ours = equations.backward(arguments | values | incoming)
    states = [values[name] for name in equations.states]
    right = torch.autograd.grad(states, leaves, list(incoming.values()), materialize_grads=True)
    for (name, gradient), expected in zip(ours.items(), right, strict=True):
        if not torch.is_tensor(gradient) or gradient.shape != (len(SCALES), UNITS):
            raise UserError(f"step_backward's gradient for {name} must be (batch, hidden)")
        gradient = gradient.sum(0) if name in equations.parameters else gradient
        if equations.guarded and not _close(gradient, expected):
            error = (gradient - expected).abs().max()
            return f"its gradient for {name} differs from autograd's by {error:.1e}"
    return None


def _close(x: Tensor, y: Tensor) -> bool:
    return torch.allclose(x.double(), y.double(), rtol=1e-8, atol=1e-8, equal_nan=True)
