"""LightningDataModules. Each states the shape of its examples and its kind of task."""

from handgrad.datamodules.base import DATA, Data
from handgrad.datamodules.tensors import Examples, TensorData

__all__ = ["DATA", "Data", "Examples", "TensorData"]
