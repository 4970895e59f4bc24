"""Norms and histograms that stay right however far gradients vanish or explode."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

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
    if parts[0].is_cpu:  # here it costs nothing to see whether float32's range sufficed
        quick = _in_float64([_row_norms(part) for part in parts])
        if all(1e-10 < norm < 1e15 for norm in quick.tolist()):
            return quick
    return _in_float64(parts)


def _in_float64(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float64))


def _row_norms(tensor: Tensor) -> Tensor:
    """They have the same norm as the matrix, and a short row loses no digits in float32."""
    short_rows = tensor.dim() == 2 and tensor.shape[1] <= 8192 and tensor.dtype == torch.float32
    return vector_norm(tensor, dim=1) if short_rows else tensor


class Histogram(NamedTuple):
    edges: np.ndarray  # equal steps from the least value to the greatest
    counts: np.ndarray  # one fewer than the edges
    total: float
    total_of_squares: float


def as_array(tensor: Tensor) -> np.ndarray:
    return elements(tensor.detach()).to("cpu", torch.float64).flatten().numpy()


def histogram(values: np.ndarray) -> Histogram | None:
    """The finite values, in buckets that fit their own range. None if there are no such values."""
    if values.size == 0:
        return None
    low, high = values.min(), values.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        return histogram(values[np.isfinite(values)])
    with np.errstate(all="ignore"):
        sums = float(values.sum()), float(np.einsum("i,i", values, values))
        per_unit = BUCKETS / (high - low)
    if not 0 < per_unit < np.inf:  # all equal, or a range that float64 cannot hold
        return Histogram(np.array([low, high]), np.array([values.size]), *sums)
    counts = np.bincount(((values - low) * per_unit).astype(np.intp), minlength=BUCKETS + 1)
    counts[-2] += counts[-1]  # the greatest value belongs to the last bucket
    return Histogram(np.linspace(low, high, BUCKETS + 1), counts[:-1], *sums)
