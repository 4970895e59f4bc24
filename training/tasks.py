"""One LightningModule for each kind of task. Each wraps any nn.Module."""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from lightning import LightningModule
from lightning.fabric.utilities.apply_func import move_data_to_device
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric
from torchmetrics.classification import MulticlassAccuracy

from handgrad.conf.schema import OptimizerConfig
from handgrad.errors import choose
from handgrad.gradients.clipping import clip_by_norm_
from handgrad.models.layers import CrossEntropyLoss, MSELoss
from handgrad.storage.parts import Batch
from handgrad.training.metrics import MeanLoss
from handgrad.training.optimizers import OPTIMIZERS, SCHEDULES, make_optimizer, make_schedule

STAGES = ("train", "val", "test")


class Task(LightningModule):
    """Logs `<stage>/loss` and each of its `metrics` for batches of (*inputs, y).

    With `masked`, training leaves out targets of −1 or NaN, as validation and the test always do.
    With a `baseline`, the test also scores that constant answer.
    """

    higher_is_better = False  # of the first metric

    def __init__(
        self, model: nn.Module, loss: nn.Module, metrics: dict[str, Metric],
        optimizer: OptimizerConfig | None, masked: bool, baseline: Tensor | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.model, self.loss, self.masked, self.baseline = model, loss, masked, baseline
        self.metric_names = list(metrics)
        self.metrics: Any = nn.ModuleDict()
        for stage in STAGES:
            mean = {} if stage == "train" else {"loss": MeanLoss()}
            for name, metric in (mean | metrics).items():
                self.metrics[f"{stage}/{name}"] = metric.clone()
        for name, metric in metrics.items() if baseline is not None else ():
            self.metrics[f"test/baseline_{name}"] = metric.clone()
        self.settings = optimizer or OptimizerConfig()
        choose("optimizer", self.settings.name, OPTIMIZERS)
        choose("schedule", self.settings.schedule, SCHEDULES)
        self._recent: list[tuple[Tensor, Tensor, Tensor]] = []

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs)

    def output(self, stage: str, inputs: Sequence[Tensor], first: bool) -> Tensor:
        """`first` is true for the first batch of a pass."""
        return self.model(*inputs)

    def scored(self, output: Tensor, y: Tensor, masked: bool) -> tuple[Tensor, Tensor]:
        """The outputs and the targets that count, a row for each."""
        raise NotImplementedError

    def for_metrics(self, output: Tensor, y: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        *inputs, y = batch
        shared = self.trainer.world_size > 1
        output, y = self.scored(
            self.output("train", inputs, batch_idx == 0), y, self.masked or shared
        )
        loss = self.loss(output, y) if len(y) else output.sum()
        for_metrics = self.for_metrics(output.detach(), y, loss.detach())
        if shared:
            loss = self._shared(loss, y.numel())
        self._recent.append((loss.detach(), *for_metrics))
        return loss

    def _shared(self, loss: Tensor, count: int) -> Tensor:
        """The mean over all processes' targets, with this process's part of its gradient.

        DDP averages the processes, so each must first weigh as much as its targets do.
        """
        sums = torch.stack([loss.detach() * count, loss.new_tensor(count)])
        total, targets = self.trainer.strategy.reduce(sums, reduce_op="sum")
        mine = loss * count * self.trainer.world_size / targets
        return mine - mine.detach() + total / targets

    def on_train_start(self) -> None:
        """A resumed run may have another rate or length than the one that its checkpoint had."""
        schedule: Any = self.lr_schedulers()
        schedule.base_lrs = [self.settings.lr] * len(schedule.base_lrs)
        for group, share in zip(schedule.optimizer.param_groups, schedule.lr_lambdas, strict=True):
            group.update(
                lr=self.settings.lr * share(schedule.last_epoch), initial_lr=self.settings.lr
            )

    def position(self) -> dict[str, Any]:
        """What this process needs to go on from the middle of an epoch."""
        within = not self.trainer.is_last_batch
        states = {
            name: self.metrics[f"train/{name}"].metric_state for name in self.metric_names * within
        }
        return move_data_to_device({"recent": self._recent, "metrics": states}, torch.device("cpu"))

    def set_position(self, position: dict[str, Any]) -> None:
        position = move_data_to_device(position, self.device)
        self._recent = position["recent"]
        for name, state in position["metrics"].items():
            metric = self.metrics[f"train/{name}"]
            for key in metric.metric_state:
                setattr(metric, key, state[key])

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Logging costs as much as a small model's step, so it takes several steps at once."""
        every = getattr(self.trainer, "log_every_n_steps", 0) or 50
        if (self.global_step + 1) % every and not self.trainer.is_last_batch:
            return
        losses, *pairs = zip(*self._recent, strict=True)
        self._recent.clear()
        self.log("train/loss", torch.stack(losses).mean(), prog_bar=True)
        self.log("train/lr", optimizer.param_groups[0]["lr"])
        self._measure("train/", *map(torch.cat, pairs))
        for name in self.metric_names:
            self.log(f"train/{name}", self.metrics[f"train/{name}"], on_step=False, on_epoch=True)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("val", batch, batch_idx)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("test", batch, batch_idx)

    def _evaluate(self, stage: str, batch: Batch, batch_idx: int) -> None:
        *inputs, y = batch
        output, y = self.scored(self.output(stage, inputs, batch_idx == 0), y, masked=True)
        if len(y):
            loss = self.loss(output, y)
            self.metrics[f"{stage}/loss"].update(loss, torch.tensor(y.numel()))
            predictions, targets = self.for_metrics(output, y, loss)
            self._measure(f"{stage}/", predictions, targets)
            if stage == "test" and self.baseline is not None:
                self._measure("test/baseline_", self.constant(batch[-1]), targets)
        for name, metric in self.metrics.items() if batch_idx == 0 else ():
            if name.startswith(stage):
                self.log(name, metric, prog_bar=name in ("val/loss", f"val/{self.metric_names[0]}"))

    def constant(self, y: Tensor) -> Tensor:
        """The baseline's answers to a batch's targets, as the metrics take them."""
        raise NotImplementedError

    def _measure(self, prefix: str, predictions: Tensor, y: Tensor) -> None:
        for name in self.metric_names if len(y) else ():
            self.metrics[prefix + name].update(predictions, y)

    def configure_optimizers(self) -> Any:
        # A fused optimizer takes one pass over memory. It also unscales float16 gradients inside
        # its step, which is too late for clipping.
        scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        real = all(p.is_floating_point() for p in self.parameters())
        sparse = any(getattr(module, "sparse", False) is True for module in self.modules())
        fused = self.device.type in ("cpu", "cuda") and real and not (scaled or sparse)
        optimizer = make_optimizer(self.model, self.settings, fused=fused or None)
        steps = self.trainer.estimated_stepping_batches
        schedule = make_schedule(optimizer, self.settings, steps if steps > 0 else inf)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(self.parameters(), gradient_clip_val)
        elif gradient_clip_val:
            clip_by_norm_(self.parameters(), gradient_clip_val)


class Classification(Task):
    """For a model that scores each of `output_size` classes, once or at every step.

    `engine` is the loss's. `baseline` is a class to guess every time.
    """

    higher_is_better = True

    def __init__(
        self, model: nn.Module, output_size: int, optimizer: OptimizerConfig | None = None,
        engine: str = "auto", masked: bool = False, baseline: int | None = None,
    ) -> None:  # fmt: skip
        accuracy = MulticlassAccuracy(output_size, average="micro", validate_args=False)
        guess = None if baseline is None else torch.tensor(baseline)
        super().__init__(
            model, CrossEntropyLoss(engine=engine), {"acc": accuracy}, optimizer, masked, guess
        )

    def scored(self, output: Tensor, y: Tensor, masked: bool) -> tuple[Tensor, Tensor]:
        return labelled_rows(output, y, masked)

    def for_metrics(self, output: Tensor, y: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        return output.argmax(dim=1), y

    def constant(self, y: Tensor) -> Tensor:
        return torch.full_like(y[y >= 0], int(self.baseline))  # type: ignore[arg-type]


def labelled_rows(scores: Tensor, y: Tensor, masked: bool) -> tuple[Tensor, Tensor]:
    if y.dim() > 1:
        scores, y = scores.flatten(0, -2), y.flatten()
    if masked and not (known := y >= 0).all():
        scores, y = scores[known], y[known]
    return scores, y


class Regression(Task):
    """For a model whose output has the targets' shape. The loss is the mean squared error.

    Errors are reported times `units`, one for each value. `baseline` is a constant answer.
    """

    def __init__(
        self, model: nn.Module, optimizer: OptimizerConfig | None = None, engine: str = "auto",
        masked: bool = False, baseline: Sequence[float] | None = None,
        units: Sequence[float] = (1,),
    ) -> None:  # fmt: skip
        metrics = {"mae": MeanAbsoluteError(), "rmse": MeanSquaredError(squared=False)}
        guess = None if baseline is None else torch.tensor(baseline)
        super().__init__(model, MSELoss(engine=engine), metrics, optimizer, masked, guess)
        self.units = torch.tensor(units, dtype=torch.float64)
        for metric in self.metrics.values():
            metric.set_dtype(torch.float64)  # squares in the user's units can pass float32's range

    def scored(self, output: Tensor, y: Tensor, masked: bool) -> tuple[Tensor, Tensor]:
        if output.shape != y.shape:
            raise ValueError(
                f"expected targets of shape {tuple(output.shape)}, got {tuple(y.shape)}"
            )
        self.units = self.units.to(y.device)
        self._units = self.units.expand_as(y).flatten()
        output, y = output.flatten(), y.flatten()
        if masked and not (known := ~y.isnan()).all():
            output, y, self._units = output[known], y[known], self._units[known]
        return output, y

    def for_metrics(self, output: Tensor, y: Tensor, loss: Tensor) -> tuple[Tensor, Tensor]:
        return output * self._units, y * self._units

    def constant(self, y: Tensor) -> Tensor:
        return (self.baseline.to(y.device) * self.units).expand_as(y)[~y.isnan()]  # type: ignore[union-attr]
