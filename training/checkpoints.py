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
from lightning.pytorch.plugins import CheckpointIO

from handgrad.conf.schema import TrainerConfig
from handgrad.storage.checkpoint import write_checkpoint
from handgrad.training import ddp
from handgrad.training.signals import Signals

SAVE_IS_DUE = 1  # a reason to save that is smaller than the number of any signal that stops a run


class InMemory(CheckpointIO):
    """Passes checkpoints to and from Lightning in memory, so that `storage/` handles the files.

    A checkpoint to resume from has already been checked and brought up to today's format, and
    only rank 0's machine need have the file. A new one is written after Lightning has returned,
    because Lightning makes the other ranks wait, and they would wait forever if the write failed.
    """

    def __init__(self, to_resume_from: dict[str, Any]) -> None:
        self.to_resume_from = to_resume_from
        self.saved: dict[str, Any] = {}

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.to_resume_from

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        self.saved = checkpoint

    def remove_checkpoint(self, path: str | Path) -> None:
        """A run replaces its two checkpoints, and never removes one."""


class Checkpoints(Checkpoint):
    """Saves after each epoch, every few minutes within one, and on a signal. Also stops early.

    Lightning's own callbacks save no random state, keep the best score only while the folder stays
    where it was, and forget on resuming that they had stopped.

    The trainer needs `in_memory` among its plugins. `extras` are added to every checkpoint.
    """

    def __init__(
        self,
        folder: Path,
        config: TrainerConfig,
        higher_is_better: bool,
        extras: dict[str, Any],
        signals: Signals,
        in_memory: InMemory,
    ) -> None:
        self.folder = folder
        self.config = config
        self.higher_is_better = higher_is_better
        self.extras = extras
        self.signals = signals
        self.in_memory = in_memory
        self.best: float | None = None
        self.waited = 0  # epochs since the best
        self.latest: dict[str, float] = {}  # the last epoch's training metrics
        self._processes: list[dict[str, Any]] = []  # each rank's random state and position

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

    def on_save_checkpoint(self, trainer: Trainer, task: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.extras)

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self._saved_at = monotonic()
        trainer.should_stop = self._out_of_patience()
        if self._processes:
            mine = self._processes[ddp.rank()]
            _set_random_state(mine["random"], task.device)
            task.set_position(mine["task"])
        elif ddp.rank() > 0:
            # With one seed for all, dropout would drop the same units in every process.
            torch.manual_seed(torch.initial_seed() + 2**32 - ddp.rank())

    def on_train_batch_end(
        self, trainer: Trainer, task: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if trainer.is_last_batch:
            return  # The save at the end of the epoch comes next.
        if (index + 1) % trainer.accumulate_grad_batches != 0:
            return  # A checkpoint cannot hold a gradient that is only partly accumulated.
        # Every rank must take part in a save, so all follow the one with the strongest reason.
        reason = ddp.largest(self._reason_to_save())
        if not reason:
            return
        # Weights that have diverged must not replace the last good checkpoint.
        if all(parameter.isfinite().all() for parameter in task.parameters()):
            self._save(trainer, task, ["last.ckpt"])
        self._exit_if_signalled(reason)

    def on_train_epoch_end(self, trainer: Trainer, task: Any) -> None:
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.latest = {
            f"train/{name}": metrics[f"train/{name}"] for name in (*task.metric_names, "loss")
        }
        score = metrics[self.config.monitor]
        if self._beats_the_best(score):
            self.best = score
            self.waited = 0
            self._save(trainer, task, ["best.ckpt", "last.ckpt"])
        else:
            self.waited += 1
            self._save(trainer, task, ["last.ckpt"])
        trainer.should_stop = self._out_of_patience()
        self._exit_if_signalled(ddp.largest(self.signals.received))

    def _reason_to_save(self) -> int:
        """The number of a signal that has come, or else SAVE_IS_DUE, or else 0."""
        if self.signals.received:
            return self.signals.received
        if monotonic() - self._saved_at >= 60 * self.config.checkpoint_minutes:
            return SAVE_IS_DUE
        return 0

    def _beats_the_best(self, score: float) -> bool:
        if self.best is None:
            return True
        return score > self.best if self.higher_is_better else score < self.best

    def _out_of_patience(self) -> bool:
        return isinstance(self.config.patience, int) and self.waited >= self.config.patience

    def _exit_if_signalled(self, reason: int) -> None:
        if reason > SAVE_IS_DUE:
            self.signals.received = reason
            sys.exit(128 + reason)

    def _save(self, trainer: Trainer, task: Any, names: list[str]) -> None:
        mine = {"random": _random_state(task.device), "task": task.position()}
        self._processes = ddp.gather(mine)
        paths = [self.folder / name for name in names]
        trainer.save_checkpoint(paths[-1], weights_only=False)

        def write() -> None:
            # TensorBoard's curves must reach as far as the checkpoint does.
            for logger in trainer.loggers:
                logger.experiment.flush()  # type: ignore[attr-defined]
            write_checkpoint(self.in_memory.saved, *paths)

        ddp.on_rank_zero(write)
        self._saved_at = monotonic()


def _random_state(device: torch.device) -> dict[str, Any]:
    """handgrad draws only from torch, but the user's own model may use Python's or NumPy's."""
    numpy_state: Any = np.random.get_state()
    algorithm, keys, *rest = numpy_state
    state = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (algorithm, keys.tolist(), *rest),  # a checkpoint may not hold an array
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
