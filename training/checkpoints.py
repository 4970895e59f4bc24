"""best.ckpt and last.ckpt, with all that makes a resumed run equal an uninterrupted one."""

import random
import sys
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO

from handgrad.conf.schema import TrainerConfig
from handgrad.storage.checkpoint import write_checkpoint
from handgrad.training import ddp
from handgrad.training.signals import Signals

DUE = 1  # below every signal's number


class Checkpoints(Checkpoint):
    """Saves after each epoch, every few minutes within one, and on a signal. Also stops early.

    Lightning's own callbacks save no random state, keep the best score only while the folder stays
    where it was, and forget on resuming that they had stopped.
    """

    def __init__(
        self, folder: Path, config: TrainerConfig, higher_is_better: bool, extras: dict[str, Any],
        signals: Signals,
    ) -> None:  # fmt: skip
        self.folder, self.config, self.extras, self.signals = folder, config, extras, signals
        self.sign = -1 if higher_is_better else 1
        self.best: float | None = None
        self.waited = 0  # epochs since the best
        self.latest: dict[str, float] = {}  # the last epoch's training metrics
        self._processes: list[dict[str, Any]] = []

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "waited": self.waited,
            "latest": self.latest,
            "processes": self._processes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.waited, self.latest = state["best"], state["waited"], state["latest"]
        self._processes = state["processes"]

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self._saved = monotonic()
        trainer.should_stop = self._out_of_patience()
        if self._processes:
            mine = self._processes[ddp.rank()]
            _set_random_state(mine["random"], task.device)
            task.set_position(mine["task"])
        elif ddp.rank():  # or every process would drop the same units
            torch.manual_seed(torch.initial_seed() + 2**32 - ddp.rank())

    def on_train_batch_end(
        self, trainer: Trainer, task: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if trainer.is_last_batch or (index + 1) % trainer.accumulate_grad_batches:
            return  # the epoch's own save is next, or a gradient is half summed
        due = monotonic() - self._saved >= 60 * self.config.checkpoint_minutes
        if reason := ddp.largest(self.signals.received or DUE * due):
            if all(p.isfinite().all() for p in task.parameters()):  # or the good one would be lost
                self._save(trainer, task, "last")
            self._obey(reason)

    def on_train_epoch_end(self, trainer: Trainer, task: Any) -> None:
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.latest = {
            f"train/{name}": metrics[f"train/{name}"] for name in (*task.metric_names, "loss")
        }
        score = metrics[self.config.monitor]
        better = self.best is None or self.sign * score < self.sign * self.best
        self.best, self.waited = (score, 0) if better else (self.best, self.waited + 1)
        self._save(trainer, task, *["best"] * better, "last")
        trainer.should_stop = self._out_of_patience()
        self._obey(ddp.largest(self.signals.received))

    def _out_of_patience(self) -> bool:
        return isinstance(self.config.patience, int) and self.waited >= self.config.patience

    def _obey(self, reason: int) -> None:
        if reason > DUE:
            self.signals.received = reason
            sys.exit(128 + reason)

    def _save(self, trainer: Trainer, task: Any, *names: str) -> None:
        self._processes = ddp.gather(
            {"random": _random_state(task.device), "task": task.position()}
        )
        checkpoint = trainer._checkpoint_connector.dump_checkpoint() | self.extras

        def write() -> None:
            for logger in trainer.loggers:  # the curves must reach as far as the checkpoint
                logger.experiment.flush()  # type: ignore[attr-defined]
            write_checkpoint(checkpoint, *(self.folder / f"{name}.ckpt" for name in names))

        ddp.first(write)
        self._saved = monotonic()


class AlreadyRead(TorchCheckpointIO):
    """Hands Lightning a checkpoint that has been checked, and that other machines may lack."""

    def __init__(self, content: dict[str, Any]) -> None:
        super().__init__()
        self.content = content

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.content


def _random_state(device: torch.device) -> dict[str, Any]:
    """Python's and NumPy's are for the user's own model."""
    numpy: Any = np.random.get_state()
    state = {"torch": torch.get_rng_state(), "python": random.getstate()}
    state["numpy"] = numpy[0], numpy[1].tolist(), *numpy[2:]
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)
