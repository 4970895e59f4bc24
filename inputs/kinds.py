"""Every kind of preparation. `restore` knows a class once its module has been imported."""

from handgrad.inputs.arrays.preparation import ArrayPreparation
from handgrad.inputs.series.preparation import SeriesPreparation
from handgrad.inputs.stored import restore
from handgrad.inputs.tables.preparation import TablePreparation
from handgrad.inputs.text.preparation import TextPreparation

__all__ = [
    "ArrayPreparation",
    "SeriesPreparation",
    "TablePreparation",
    "TextPreparation",
    "restore",
]
