"""Norms and histograms that stay right however far gradients vanish or explode."""

from collections.abc import Sequence
from math import isfinite
from typing import NamedTuple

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
    edges: list[float]  # equal steps from the least value to the greatest
    counts: list[int]  # one fewer than the edges
    total: float
    total_of_squares: float


def flat(tensor: Tensor) -> Tensor:
    """Its numbers in a row, on the CPU, in at least float32."""
    values = elements(tensor.detach())
    return values.to("cpu", torch.promote_types(values.dtype, torch.float32)).flatten()


def histogram(tensor: Tensor) -> Histogram | None:
    """The finite values, in buckets that fit their own range. None if there are no such values."""
    values = flat(tensor)
    if len(values) == 0:
        return None
    low, high = (bound.item() for bound in values.aminmax())
    if not (isfinite(low) and isfinite(high)):
        return histogram(values[values.isfinite()])
    if not (1e-10 < high - low < 1e10 and len(values) < 2**24):  # past what float32 can count
        values = values.double()
    sums = values.sum().item(), values.dot(values).item()
    if not 1e-300 < high - low < 1e300:  # all equal, or as good as
        return Histogram([low, high], [len(values)], *sums)
    edges = [low + (high - low) * place / BUCKETS for place in range(BUCKETS)]
    return Histogram([*edges, high], values.histc(BUCKETS, low, high).long().tolist(), *sums)
