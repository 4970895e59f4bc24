"""The mean loss when some targets do not count: those that are −1, for a class, or NaN."""

from collections.abc import Callable

from torch import Tensor, nn


def counts(y: Tensor) -> Tensor:
    """For each target, whether it counts."""
    return ~y.isnan() if y.is_floating_point() else y >= 0


def masked_mean(
    loss: nn.Module, output: Tensor, y: Tensor, right_output: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The mean loss over the targets that count, and their number.

    `output` has a row for each target. `right_output` gives the row that answers the target 0.
    """
    known = counts(y)
    count = known.sum()
    if y.is_cpu:
        if count == 0:
            # Under DDP a process may get no target that counts, and must still run backward.
            # The sum of no rows is a zero that is connected to the weights.
            return output[known].sum(), count
        if count < len(y):
            output, y = output[known], y[known]
        return loss(output, y), count

    # Leaving rows out would give a shape that only the GPU knows, and Python would wait for it.
    # So each such row becomes a perfect answer to the target 0, which sends back no gradient.
    filler = right_output(output)
    known_rows = known.view(-1, *[1] * filler.dim())
    total = len(y) * loss(output.where(known_rows, filler), y.masked_fill(~known, 0))
    # A perfect answer has no loss either, unless the loss has been edited.
    fillers_total = (len(y) - count) * loss(filler[None], y.new_zeros(1))
    return (total - fillers_total) / count.clamp(min=1), count
