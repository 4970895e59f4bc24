"""The Lightning callback that watches gradients."""

from collections.abc import Mapping
from math import isfinite
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, device, distributed
from torch.optim import Optimizer

from handgrad.errors import require_positive
from handgrad.gradients.diagnosis import Finding
from handgrad.gradients.history import History
from handgrad.gradients.watcher import GradientWatcher


class GradientMonitor(Callback):
    """Gives each optimizer of any LightningModule a `GradientWatcher`, with these arguments.

    They see the true gradients: accumulated, unscaled and not yet clipped. With `verbose`, the
    findings are printed when training ends.
    """

    def __init__(
        self, points: int = 250, probes: int = 20, include: str | None = None, verbose: bool = True
    ) -> None:
        require_positive(points=points, probes=probes)
        self.options: dict[str, Any] = {"points": points, "probes": probes, "include": include}
        self.verbose = self._prints = verbose
        self._watchers: dict[Optimizer, GradientWatcher] = {}
        self._findings: list[Finding] = []
        self._losses: list[Tensor] = []
        self.histories: list[History] = []  # the latest fit's, one for each optimizer

    @property
    def findings(self) -> list[Finding]:
        """What looks wrong so far, or in the latest fit."""
        return self._findings + [f for watcher in self._watchers.values() for f in watcher.findings]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._findings = []
        shared = isinstance(trainer.strategy, DDPStrategy) and trainer.world_size > 1
        if not (trainer.is_global_zero or shared):
            return
        self._prints = self.verbose and trainer.is_global_zero
        endless = trainer.max_epochs == -1 and trainer.max_steps == -1
        total = -1 if endless else trainer.estimated_stepping_batches
        board = next((x for x in trainer.loggers if isinstance(x, TensorBoardLogger)), None)

        board = board if trainer.is_global_zero else None

        def gather(mine: Any) -> list[Any]:
            every = [mine] * (trainer.world_size if shared else 1)
            if shared:
                distributed.all_gather_object(every, move_data_to_device(mine, device("cpu")))
            return every

        def also_log(scalars: Mapping[str, float], step: int) -> None:
            for logger in trainer.loggers:
                if logger is not board and trainer.is_global_zero:
                    logger.log_metrics(dict(scalars), step)

        for place, optimizer in enumerate(trainer.optimizers):
            self._watchers[optimizer] = GradientWatcher(
                pl_module,
                optimizer,
                board.experiment if board else None,
                total_steps=int(total) if isfinite(total) and total > 0 else None,
                scaler=getattr(trainer.precision_plugin, "scaler", None),
                first_step=trainer.global_step // len(trainer.optimizers),
                label=f"_optimizer{place}" if place else "",
                also_log=also_log,
                gather=gather,
                **self.options,
            )
        self.histories = [watcher.history for watcher in self._watchers.values()]

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        """Lightning has already divided the loss among micro-batches, and scaled it."""
        if self._watchers and loss.numel() == 1:
            scaler: Any = getattr(trainer.precision_plugin, "scaler", None)
            scaled = scaler is not None and scaler.is_enabled()
            self._losses.append(
                loss.detach() / scaler._get_scale_async() if scaled else loss.detach()
            )

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if watcher := self._watchers.get(optimizer):
            loss = sum(self._losses[1:], self._losses[0]) if self._losses else None
            watcher.observe(loss, may_be_last=trainer.is_last_batch or trainer.should_stop)
        self._losses.clear()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._close()  # the steps just before a failure matter most

    def _close(self) -> None:
        while self._watchers:
            findings = self._watchers.pop(next(iter(self._watchers))).close()
            self._findings += findings
            for finding in findings if self._prints else ():
                print(finding)
