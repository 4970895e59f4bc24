"""The plain training loop that the lessons share."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.optim import Adam

from handgrad.gradients.clipping import clip_by_norm_


def fit(model: nn.Module, loss: Callable[[], Tensor], steps: int, lr: float) -> None:
    """Train with Adam and gradient clipping, at a learning rate that falls from `lr` to zero.

    Each step calls `loss()`, which makes its own batch and returns the model's loss on it.
    """
    optimizer = Adam(model.parameters(), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        optimizer.zero_grad()
        loss().backward()
        clip_by_norm_(model.parameters(), 1)
        optimizer.step()
