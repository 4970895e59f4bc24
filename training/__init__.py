"""Lightning modules that wrap any model, one for each kind of task, and the fit itself."""

from handgrad.training.tasks import Classification, Regression

__all__ = ["Classification", "Regression"]
