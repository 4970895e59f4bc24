"""Which training steps to look at."""

from math import ceil

# All runs of up to this many steps get about the same number of picks. Longer ones get more.
SHORT_RUN = 400
# A run of unknown length is taken to be this many times as long as it has been so far.
EXPECTED_GROWTH = 4


class Cadence:
    """Picks the first and last of `total` steps, and evenly spaced ones, up to `count` in all.

    Looking must stay cheap beside training, so a run shorter than `full` steps gets fewer picks.
    """

    def __init__(self, count: int, total: int | None, full: int) -> None:
        self.count = count
        self.total = total
        self.full = full
        self.next = 0

    def due(self, step: int) -> bool:
        return step >= self.next or step + 1 == self.total

    def advance(self, step: int) -> None:
        """Choose the next pick, now that `step` has been looked at."""
        if self.total is None or step >= self.total:
            self.next = step + self._gap(EXPECTED_GROWTH * step)
            return
        gap = self._gap(self.total)
        if step + 1.5 * gap > self.total:
            # The next pick would be close to the last step, which is picked anyway.
            self.next = self.total
        else:
            self.next = step + gap

    def _gap(self, total: int) -> int:
        """The number of steps between picks, in a run of `total` steps."""
        # A short run is spaced as if it were longer, so some of its picks fall past its end.
        stretched = min(total, SHORT_RUN) * self.full / SHORT_RUN
        return max(1, ceil(max(total, stretched) / self.count))
