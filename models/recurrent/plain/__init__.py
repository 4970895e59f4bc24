"""Runs a plain cell: any nn.Module that computes one time step, and knows nothing of handgrad."""

from handgrad.models.recurrent.plain.layer import Recurrent

__all__ = ["Recurrent"]
