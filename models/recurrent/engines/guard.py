"""Examines each version of a cell once, before any engine trusts its `step_backward`."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from handgrad.errors import UserError
from handgrad.models.recurrent.engines.program import Programs, programs
from handgrad.models.recurrent.equations import Equations

SCALES = (0.1, 1.0, 3.0, 10.0, 100.0)  # one for each row, to reach clamps and other branches
UNITS = 64


class Verdict(NamedTuple):
    needs_autograd: str | None = None  # why no hand-derived engine can run the cell
    stale: str | None = None  # how step_backward differs from the derivative of step
    programs: Programs | str = ""  # for the compilers, or what they cannot compile


@contextmanager
def own_graph() -> Iterator[None]:
    """Record a graph whatever the caller's mode, unseen by hooks such as checkpointing's."""
    untouched = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), untouched:
        yield


def examine(equations: Equations) -> Verdict:
    if equations.step_backward is None:
        return Verdict(needs_autograd="the cell has no step_backward")
    return _examine(equations, equations.version())


@lru_cache(maxsize=256)
@own_graph()
def _examine(equations: Equations, version: Hashable) -> Verdict:
    generator = torch.Generator().manual_seed(0)
    scale = torch.tensor(SCALES, dtype=torch.float64, device="cpu")[:, None]

    def draw(name: str) -> Tensor:
        noise = torch.randn(
            len(SCALES), UNITS, generator=generator, dtype=torch.float64, device="cpu"
        )
        return noise[0] if name in equations.parameters else scale * noise

    arguments = {name: draw(name) for name in equations.arguments}
    incoming = {name: draw(name) for name in equations.incoming}
    with torch.random.fork_rng(devices=[]):  # step itself may draw random numbers
        if reason := _not_element_wise(equations, arguments):
            return Verdict(needs_autograd=reason)
        return Verdict(None, _disagreement(equations, arguments, incoming), programs(equations))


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
    leaves = [tensor.requires_grad_() for tensor in arguments.values()]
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
