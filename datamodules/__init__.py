"""LightningDataModules. Each states the shape of its examples and its kind of task."""

from handgrad.datamodules.tensors import DATA, Examples, TensorData

__all__ = ["DATA", "Examples", "TensorData"]
