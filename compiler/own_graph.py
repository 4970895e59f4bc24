"""Lets handgrad ask autograd a question of its own, in the middle of the caller's work."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def own_graph() -> Iterator[None]:
    """Record a graph whatever the caller's mode, unseen by hooks such as checkpointing's."""
    untouched = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.enable_grad(), untouched:
        yield
