"""What is fitted on training data and stored with a run: scalers, vocabularies, fill values."""

from handgrad.storage.preparation.arrays import ArrayPreparation
from handgrad.storage.preparation.base import Preparation, restore
from handgrad.storage.preparation.series import SeriesPreparation
from handgrad.storage.preparation.table import TablePreparation
from handgrad.storage.preparation.text import TextPreparation

__all__ = [
    "ArrayPreparation", "Preparation", "SeriesPreparation", "TablePreparation", "TextPreparation",
    "restore",
]  # fmt: skip
