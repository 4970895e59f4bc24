"""What a hand-derived backward pass cannot do. It gives first derivatives, in reverse mode."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad


def under_transform() -> bool:
    """Whether torch.func, forward-mode differentiation or a tracer must see each operation."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
        or torch.compiler.is_exporting()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def refuse_transforms(engine: str) -> None:
    if under_transform():
        raise RuntimeError(
            f"engine={engine!r} does not support torch.func, forward-mode gradients or tracing: "
            "use engine='autograd'"
        )


def batched(gradients: Sequence[Tensor | None]) -> bool:
    """Whether a backward pass is running under vmap, as for a vectorised Jacobian."""
    legacy = torch._C._functorch.is_legacy_batchedtensor
    return torch._C._are_functorch_transforms_active() or any(
        g is not None and legacy(g) for g in gradients
    )


def refuse_double_backward(engine: str, gradients: Sequence[Tensor | None]) -> None:
    """Call this inside a backward pass, where gradients are on only under create_graph=True."""
    if torch.is_grad_enabled() or batched(gradients):
        raise RuntimeError(
            f"engine={engine!r} does not support double backward (create_graph=True) or batched "
            "gradients: use engine='autograd'"
        )
