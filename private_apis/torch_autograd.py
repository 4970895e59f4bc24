"""Questions about autograd's state that PyTorch answers only under private names."""

from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage
from torch.autograd import forward_ad

NO_BACKWARD_PASS = -1


def current_backward_pass() -> int:
    """A number for the backward pass that is running, or NO_BACKWARD_PASS.

    A hook needs it to tell a second backward pass from the rest of the first, and to notice that
    activation checkpointing is repeating a forward pass.
    """
    return torch._C._current_graph_task_id()


def is_transforming() -> bool:
    """Whether torch.func, forward-mode differentiation or `make_fx` is following each operation.

    None of them can see into a kernel, so a layer must know before it chooses its engine.
    """
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def are_batched(gradients: Sequence[Tensor | None]) -> bool:
    """Whether a backward pass gets many gradients at once under vmap, as for a Jacobian.

    Such a tensor looks like a single gradient, but has no memory that a kernel could read.
    """
    for gradient in gradients:
        if gradient is not None and torch._C._functorch.is_legacy_batchedtensor(gradient):
            return True
    return torch._C._are_functorch_transforms_active()


def is_view(tensor: Tensor) -> bool:
    """Whether a tensor shares another's memory. Copying every output instead would cost time."""
    return tensor._is_view()


def is_unused(storage: UntypedStorage) -> bool:
    """Whether no tensor refers to this memory any more, so that it can be used again.

    Python's own reference count misses the tensors that autograd has saved.
    """
    return torch._C._storage_Use_Count(storage._cdata) == 1


def is_inside_function() -> bool:
    """Whether, with gradients off, the forward pass of an `autograd.Function` is running.

    It turns forward-mode differentiation off as well, which `torch.no_grad()` does not. Its result
    shows no sign of it unless an input needs a gradient, and a first state often needs none.
    """
    return not torch._C._is_fwd_grad_enabled()
