"""The private names of torch that measuring gradients needs."""

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer


def float64_norms(tensors: list[Tensor]) -> Tensor:
    """Each tensor's Euclidean norm, summed in float64.

    This runs at every training step. On a GPU, `_foreach_norm` handles all the tensors at once,
    where the public `vector_norm` launches kernels for each. The public `get_total_norm` gives
    only the total, and sums in float32.
    """
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float64))


def edit_count(tensor: Tensor) -> int:
    """A number that rises whenever the tensor is edited in place, as clipping does to a gradient.

    torch has no public way to read it. Without it, the only way to notice clipping would be to
    measure every gradient a second time at every step.
    """
    return tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of, or None if it is not a view.

    A view loses its gradient hooks when it is edited in place, and its base does not. No public
    name leads from a view to its base.
    """
    return tensor._base


def is_still_scaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Whether the optimizer's gradients still include the loss scale.

    The only public way to find out is to call `unscale_`, which raises if it was called before.
    If it was not, that call would change the gradients, and the user's own call would raise.
    """
    if not scaler.is_enabled():
        return False
    return scaler._per_optimizer_states[id(optimizer)]["stage"].name == "READY"
