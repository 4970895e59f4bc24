"""Every step's gradient norms, summed up now and then so that no spike is lost."""

from math import ceil, hypot, isfinite
from typing import NamedTuple

from torch import Tensor

from handgrad.gradients.history import Point

MOST_WAITING = 64  # steps whose norms stay on the device; reading them makes the host wait


class Cadence:
    """Picks the first and last of `total` steps, and up to `count` in all.

    Looking must stay cheap beside training, so a run shorter than `full` steps gets fewer picks.
    """

    def __init__(self, count: int, total: int | None, full: int) -> None:
        self.count, self.total, self.full, self.next = count, total, full, 0

    def due(self, step: int) -> bool:
        return step >= self.next or step + 1 == self.total

    def advance(self, step: int) -> None:
        known = self.total is not None and step < self.total
        total = self.total if self.total and known else 4 * step
        gap = max(1, ceil(max(total, min(total, 400) * self.full / 400) / self.count))
        crowded = known and step + 1.5 * gap > total  # the last step will do
        self.next = total if crowded else step + gap


class Measured(NamedTuple):
    step: int
    names: tuple[str, ...]
    norms: Tensor  # for each name
    loss: Tensor | None


class Window:
    """With `skips_overflows`, a loss scaler skips each step whose gradient is not finite."""

    def __init__(self, skips_overflows: bool) -> None:
        self.skips_overflows, self.skipped = skips_overflows, 0
        self.clipping = False  # whether anything has ever changed the gradients before a step
        self._waiting: list[Measured] = []
        self._clipped: dict[int, Tensor] = {}
        self._start()

    def _start(self) -> None:
        self.peaks: dict[str, float] = {}
        self._steps = self._clipped_steps = 0
        self._peak = self._clipped_peak = 0.0
        self._loss_sum: float | None = None
        self._first_non_finite: tuple[int, str] | None = None

    def add(self, measured: Measured) -> None:
        if len(self._waiting) >= MOST_WAITING:
            self._read()
        self._waiting.append(measured)

    def add_clipped(self, norms: Tensor) -> None:
        """The latest step's norms as the optimizer used them."""
        self.clipping, self._clipped[self._waiting[-1].step] = True, norms

    def _read(self) -> None:
        for step, names, norms, loss in self._waiting:
            sizes = norms.tolist()
            total = hypot(*sizes)
            if not isfinite(total):
                if self.skips_overflows:  # that is no explosion
                    self.skipped += 1
                    continue
                # Backward runs from the last layer, so that is where it began.
                where = [
                    name for name, size in zip(names, sizes, strict=True) if not isfinite(size)
                ]
                self._first_non_finite = self._first_non_finite or (step, (where or names)[-1])
            clipped = hypot(*self._clipped[step].tolist()) if step in self._clipped else total
            for name, size in zip(names, sizes, strict=True):
                self.peaks[name] = _larger(self.peaks.get(name, 0.0), size)
            self._peak, self._clipped_peak = (
                _larger(self._peak, total),
                _larger(self._clipped_peak, clipped),
            )
            self._steps += 1
            self._clipped_steps += clipped < total * (1 - 1e-5)
            if loss is not None:
                self._loss_sum = (self._loss_sum or 0.0) + loss.item()
        self._waiting.clear()
        self._clipped.clear()

    def close(self, step: int) -> tuple[Point, dict[str, float], float] | None:
        """The steps so far as a point, each parameter's peak, and the share that were clipped."""
        self._read()
        if not self._steps:
            return None
        loss = None if self._loss_sum is None else self._loss_sum / self._steps
        point = Point(step, self._peak, self._clipped_peak, loss, self._first_non_finite)
        result = point, self.peaks, self._clipped_steps / self._steps
        self._start()
        return result


def _larger(a: float, b: float) -> float:
    """NaN is the largest of all."""
    return a if a != a or a >= b else b
