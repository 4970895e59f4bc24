"""The guard against an edited `step` whose `step_backward` was left as it was."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch

from handgrad.models.recurrent.equations import Equations

SCALES = (0.1, 1.0, 3.0, 10.0, 100.0)  # one for each row, to reach clamps and other branches
UNITS = 64


@contextmanager
def own_graph() -> Iterator[None]:
    """Record a graph whatever the caller's mode, unseen by hooks such as checkpointing's."""
    untouched = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), untouched:
        yield


def disagreement(equations: Equations) -> str | None:
    """How `step_backward` differs from autograd's derivative of `step`, if it does."""
    return _check(equations, equations.version()) if equations.guarded else None


@lru_cache(maxsize=256)
@own_graph()
def _check(equations: Equations, version: Hashable) -> str | None:
    generator = torch.Generator().manual_seed(0)  # its own, so the caller's random state stays

    def draw(rows: int = len(SCALES)) -> torch.Tensor:
        scale = torch.tensor(SCALES if rows > 1 else [1.0], dtype=torch.float64, device="cpu")
        noise = torch.randn(rows, UNITS, generator=generator, dtype=torch.float64, device="cpu")
        return scale[:, None] * noise

    shared = {name: draw(rows=1)[0] for name in equations.parameters}
    arguments = {name: shared[name] if name in shared else draw() for name in equations.arguments}
    incoming = {name: draw() for name in equations.incoming}
    leaves = [tensor.requires_grad_() for tensor in arguments.values()]
    with torch.random.fork_rng(devices=[]):  # step itself may draw random numbers
        values = equations.forward(arguments)
        ours = equations.backward(arguments | values | incoming)
    states = [values[name] for name in equations.states]
    right = torch.autograd.grad(states, leaves, list(incoming.values()), materialize_grads=True)
    for (name, gradient), expected in zip(ours.items(), right, strict=True):
        if not torch.is_tensor(gradient) or gradient.shape != (len(SCALES), UNITS):
            return f"its gradient for {name} is not a tensor with one row per example"
        gradient = gradient.sum(0) if name in shared else gradient
        if not torch.allclose(gradient, expected, rtol=1e-8, atol=1e-8, equal_nan=True):
            error = (gradient - expected).abs().max()
            return f"its gradient for {name} differs from autograd's by {error:.1e}"
    return None
