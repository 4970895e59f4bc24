"""The rule for NaN or infinity in a gradient."""

from handgrad.gradients.diagnosis.findings import Finding, Remedy, finding, smaller_steps
from handgrad.gradients.diagnosis.measures import has_plain_cell
from handgrad.gradients.history import History


def non_finite_gradient(history: History) -> Finding | None:
    """One such step is enough, because the update carries it into the weights."""
    for point in history.points:
        if point.first_non_finite:
            step, where = point.first_non_finite
            recurrent = bool(history.probes[0].through_time)
            plain = has_plain_cell(history.probes[0])
            remedy = non_finite_remedy(step, history.probes[-1].lr, recurrent, plain)
            return finding("non_finite", where, step, "its gradient holds NaN or infinity", remedy)
    return None


def non_finite_remedy(step: int, lr: float, recurrent: bool, plain: bool) -> Remedy:
    if step > 0:
        return smaller_steps(lr)
    # No update has happened yet, so the learning rate is not to blame.
    if plain:
        return Remedy("check the inputs for NaN, and the cell for a division by zero", [])
    override = "model.orthogonal=1" if recurrent else "model.init=kaiming"
    return Remedy("check the inputs for NaN, and start from smaller weights", [override])
