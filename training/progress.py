"""Progress while training: a bar in a terminal, and plain lines in a file or pipe."""

import sys
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar
from rich.progress import ProgressColumn, Task


class _Bar(RichProgressBar):
    """Lightning's bar counts epochs from 0. This one counts from 1, as the results do."""

    epoch_label = ""

    def configure_columns(self, trainer: Trainer) -> list[ProgressColumn]:
        _label, *other_columns = super().configure_columns(trainer)
        return [_LabelColumn(self), *other_columns]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A run that resumes within an epoch skips that epoch's `on_train_epoch_start`.
        self.epoch_label = _epoch_label(trainer)
        super().on_train_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.epoch_label = _epoch_label(trainer)
        super().on_train_epoch_start(trainer, pl_module)

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return {k: v for k, v in super().get_metrics(trainer, pl_module).items() if k != "v_num"}


class _LabelColumn(ProgressColumn):
    """The words to the left of each bar."""

    def __init__(self, bar: _Bar) -> None:
        super().__init__()
        self.bar = bar

    def render(self, task: Task) -> str:
        if task.id == self.bar.train_progress_bar_id:
            return self.bar.epoch_label
        return task.description


def _epoch_label(trainer: Trainer) -> str:
    return f"epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"


class _Lines(ProgressBar):
    """A line for each epoch, and one every half minute within a long epoch."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.printed = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if time.monotonic() - self.printed > 30:
            self._line(trainer, f", batch {index + 1}/{trainer.num_training_batches}")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._line(trainer, "")

    def _line(self, trainer: Trainer, detail: str) -> None:
        metrics = "".join(f"  {k} {v:.4f}" for k, v in trainer.progress_bar_metrics.items())
        print(f"{_epoch_label(trainer)}{detail}{metrics}", flush=True)
        self.printed = time.monotonic()

    def disable(self) -> None:
        """Lightning calls this on the ranks above 0, whose output is discarded anyway."""


class EvaluationLines(ProgressBar):
    """A line every ten seconds, kept out of the results on standard output."""

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.printed = time.monotonic()

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        index: int,
        dataloader_idx: int = 0,
    ) -> None:
        if time.monotonic() - self.printed > 10:
            print(f"batch {index + 1}/{trainer.num_test_batches[0]}", file=sys.stderr)
            self.printed = time.monotonic()


class Stopwatch(Callback):
    """Times all the epochs, with their validation and checkpoints."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._started: float | None = None

    def _elapsed(self) -> float:
        if self._started is None:
            return self.seconds
        return time.perf_counter() - self._started

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._elapsed()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds = state["seconds"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter() - self.seconds

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds = self._elapsed()
        self._started = None


def progress_display() -> Callback:
    return _Bar() if sys.stdout.isatty() else _Lines()
