"""Lightning modules that wrap any model, one for each kind of task, and the fit itself."""

from handgrad.training.classification import Classification
from handgrad.training.language import LanguageModelling
from handgrad.training.regression import Regression

__all__ = ["Classification", "LanguageModelling", "Regression"]
