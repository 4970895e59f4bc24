"""The Lightning callback that watches gradients."""

from math import ceil, inf, isfinite

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor
from torch.optim import Optimizer

from handgrad.errors import require_positive
from handgrad.gradients.board import Snapshot, write_snapshot
from handgrad.gradients.statistics import norms


class Cadence:
    """Picks the first step, and about `count` more, out of `total`."""

    def __init__(self, count: int, total: float) -> None:
        self.count, self.total, self.next = count, total, 0

    def due(self, step: int) -> bool:
        return step >= self.next

    def advance(self, step: int) -> None:
        total = self.total if isfinite(self.total) and self.total > 0 else 4 * step  # unknown
        self.next = step + max(1, ceil(total / self.count))


class GradientMonitor(Callback):
    """Logs the true gradients: accumulated, unscaled and not yet clipped.

    Norms are measured at every step and written about `points` times in a run, each time as the
    largest since the last, so no spike is missed. Histograms are written about `histograms`
    times. Both include the first and the last step.
    """

    def __init__(self, points: int = 250, histograms: int = 20) -> None:
        require_positive(points=points, histograms=histograms)
        self.points, self.histograms = points, histograms

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        endless = trainer.max_epochs == -1 and trainer.max_steps == -1
        total = inf if endless else trainer.estimated_stepping_batches
        self._points, self._histograms = (
            Cadence(self.points, total),
            Cadence(self.histograms, total),
        )
        self._names = {parameter: name for name, parameter in pl_module.named_parameters()}
        self._peaks: dict[tuple[str, ...], Tensor] = {}  # since the last point, by the names seen
        self._last_snapshot: tuple[Snapshot, int] | None = None
        self._step = 0
        self._skipped: Tensor | None = None

    @torch.no_grad()
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        stepped = (p for group in optimizer.param_groups for p in group["params"])
        found = {
            self._names[p]: (p, p.grad) for p in stepped if p.grad is not None and p in self._names
        }
        if not found or not trainer.is_global_zero:
            return
        self._step = step = trainer.global_step
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            # A fused optimizer unscales inside its step, so these still carry the loss scale.
            scale = scaler.get_scale()
            found = {name: (p, gradient / scale) for name, (p, gradient) in found.items()}

        each = norms([gradient for _, gradient in found.values()])
        sizes = torch.cat([each.norm()[None], each])
        if scaler is not None:  # it skips a step that overflowed: that is no explosion
            overflowed = ~sizes[0].isfinite()
            self._skipped = overflowed + (0 if self._skipped is None else self._skipped)
            sizes = torch.where(overflowed, -inf, sizes)
        names = ("total", *found)
        self._peaks[names] = torch.maximum(self._peaks.get(names, sizes), sizes)
        if self._points.due(step):
            self._write_norms(trainer)

        may_be_last = trainer.is_last_batch or trainer.should_stop or step + 1 == trainer.max_steps
        due = self._histograms.due(step)
        if (due or may_be_last) and (scaler is None or sizes[0] != -inf):
            self._last_snapshot = None
            if due:
                self._write_histograms(trainer, found, step)
            else:  # only the end of training will tell
                copies = {
                    name: (p.clone(), gradient.clone()) for name, (p, gradient) in found.items()
                }
                self._last_snapshot = copies, step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._write_norms(trainer)
        if self._last_snapshot:
            self._write_histograms(trainer, *self._last_snapshot)
            self._last_snapshot = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if getattr(self, "_peaks", None):  # the steps just before a failure matter most
            self._write_norms(trainer)

    def _write_norms(self, trainer: Trainer) -> None:
        if not self._peaks:
            return
        scalars: dict[str, float] = {}
        for names, peaks in self._peaks.items():
            for name, peak in zip(names, peaks.tolist(), strict=True):
                tag = f"grad_norm/{name}"
                if not peak <= scalars.get(tag, -inf):  # also true of NaN
                    scalars[tag] = peak
        if self._skipped is not None:
            scalars["grad_overflow/skipped_steps"] = self._skipped.item()
        for logger in trainer.loggers:
            logger.log_metrics(scalars, self._step)
        self._peaks.clear()
        self._points.advance(self._step)

    def _write_histograms(self, trainer: Trainer, snapshot: Snapshot, step: int) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                write_snapshot(logger.experiment, snapshot, step)
        self._histograms.advance(step)
