"""Progress while training: a bar in a terminal, and plain lines in a file or pipe."""

import sys
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, RichProgressBar


class _Bar(RichProgressBar):
    def _get_train_description(self, current_epoch: int) -> str:
        return f"epoch {current_epoch + 1}/{self.trainer.max_epochs}"

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return {k: v for k, v in super().get_metrics(trainer, pl_module).items() if k != "v_num"}


class _Lines(ProgressBar):
    """A line for each epoch, and one every half minute within a long epoch."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.printed = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if time.monotonic() - self.printed > 30:
            self._line(trainer, f", batch {args[-1] + 1}/{trainer.num_training_batches}")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._line(trainer, "")

    def _line(self, trainer: Trainer, detail: str) -> None:
        metrics = "".join(f"  {k} {v:.4f}" for k, v in trainer.progress_bar_metrics.items())
        print(
            f"epoch {trainer.current_epoch + 1}/{trainer.max_epochs}{detail}{metrics}", flush=True
        )
        self.printed = time.monotonic()

    def disable(self) -> None:
        """The other processes' output is already discarded."""


class EvaluationLines(ProgressBar):
    """A line every ten seconds, kept out of the results on standard output."""

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.printed = time.monotonic()

    def on_test_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if time.monotonic() - self.printed > 10:
            print(f"batch {args[3] + 1}/{trainer.num_test_batches[0]}", file=sys.stderr)
            self.printed = time.monotonic()


class Stopwatch(Callback):
    """Times all the epochs, with their validation and checkpoints."""

    seconds = 0.0

    _started: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": time.perf_counter() - self._started if self._started else self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seconds = state["seconds"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started = time.perf_counter() - self.seconds

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seconds, self._started = self.state_dict()["seconds"], None


def progress() -> Callback:
    return _Bar() if sys.stdout.isatty() else _Lines()
