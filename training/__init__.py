"""Lightning modules that wrap any model, one for each kind of task, and the fit itself."""

from handgrad.training.language import LanguageModelling
from handgrad.training.tasks import Classification, Regression

__all__ = ["Classification", "LanguageModelling", "Regression"]
