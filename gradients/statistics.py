"""Norms and histograms that stay right however far gradients vanish or explode."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BUCKETS = 30


def elements(tensor: Tensor) -> Tensor:
    """The real numbers that a tensor stores, whether it is dense, sparse or complex."""
    tensor = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's Euclidean norm, as float64.

    In float32, the square of 1e-23 is 0 and the square of 1e20 is infinite.
    """
    parts = [elements(tensor) for tensor in tensors]
    if all(part.is_cpu for part in parts):
        return torch.tensor([_norm_on_cpu(part) for part in parts], dtype=torch.float64)
    return torch.stack(torch._foreach_norm(parts, 2, dtype=torch.float64))


def _norm_on_cpu(tensor: Tensor) -> float:
    """Float32 is seven times faster, and on a CPU it costs nothing to see whether it sufficed."""
    values = tensor.detach().flatten()
    if values.dtype == torch.float32 and len(values) <= 1 << 20:  # longer sums lose digits
        squares = values.dot(values).item()
        if 1e-20 < squares < 1e30:
            return sqrt(squares)
    return torch.linalg.vector_norm(values, dtype=torch.float64).item()


class Histogram(NamedTuple):
    edges: np.ndarray  # equal steps from the least value to the greatest
    counts: np.ndarray  # one fewer than the edges
    total: float
    total_of_squares: float


def as_array(tensor: Tensor) -> np.ndarray:
    return elements(tensor.detach()).to("cpu", torch.float64).flatten().numpy()


def histogram(values: np.ndarray) -> Histogram | None:
    """The finite values, in buckets that fit their own range. None if there are no such values."""
    finite = np.isfinite(values)
    values = values if finite.all() else values[finite]
    if values.size == 0:
        return None
    low, high = values.min(), values.max()
    with np.errstate(all="ignore"):
        sums = float(values.sum()), float(np.square(values).sum())
        per_unit = BUCKETS / (high - low)
    if not 0 < per_unit < np.inf:  # all equal, or a range that float64 cannot hold
        return Histogram(np.array([low, high]), np.array([values.size]), *sums)
    counts = np.bincount(((values - low) * per_unit).astype(np.intp), minlength=BUCKETS + 1)
    counts[-2] += counts[-1]  # the greatest value belongs to the last bucket
    return Histogram(np.linspace(low, high, BUCKETS + 1), counts[:-1], *sums)
