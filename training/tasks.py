"""One LightningModule for each kind of task. Each wraps any nn.Module."""

from math import inf
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import MeanAbsoluteError, Metric
from torchmetrics.classification import MulticlassAccuracy

from handgrad.conf.schema import OptimizerConfig
from handgrad.errors import choose
from handgrad.gradients.clipping import clip_by_norm_
from handgrad.models.layers import CrossEntropyLoss, MSELoss
from handgrad.training.optimizers import OPTIMIZERS, SCHEDULES, make_optimizer, make_schedule

Batch = tuple[Tensor, Tensor]
STAGES = ("train", "val", "test")


class Task(LightningModule):
    """Logs `<stage>/loss` and `<stage>/<metric_name>` for batches of (x, y)."""

    metric_name: str

    def __init__(
        self, model: nn.Module, loss: nn.Module, metric: Metric, optimizer: OptimizerConfig | None
    ) -> None:
        super().__init__()
        self.model, self.loss = model, loss
        self.metrics = nn.ModuleList(metric.clone() for _ in STAGES)
        self.settings = optimizer or OptimizerConfig()
        choose("optimizer", self.settings.name, OPTIMIZERS)
        choose("schedule", self.settings.schedule, SCHEDULES)
        self._recent: list[tuple[Tensor, Tensor, Tensor]] = []

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

    def predictions(self, output: Tensor) -> Tensor:
        """The model's answers, in the targets' form."""
        return output

    def training_step(self, batch: Batch) -> Tensor:
        x, y = batch
        output = self.model(x)
        loss = self.loss(output, y)
        self._recent.append(
            (loss.detach(), self.predictions(output.detach()).flatten(), y.flatten())
        )
        return loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Logging costs as much as a small model's step, so it takes several steps at once."""
        every = getattr(self.trainer, "log_every_n_steps", 0) or 50
        if (self.global_step + 1) % every and not self.trainer.is_last_batch:
            return
        losses, predictions, targets = zip(*self._recent, strict=True)
        self._recent.clear()
        self.log("train/loss", torch.stack(losses).mean(), prog_bar=True)
        self.log("train/lr", optimizer.param_groups[0]["lr"])
        self._measure("train", torch.cat(predictions), torch.cat(targets))

    def validation_step(self, batch: Batch) -> None:
        self._evaluate("val", *batch)

    def test_step(self, batch: Batch) -> None:
        self._evaluate("test", *batch)

    def _evaluate(self, stage: str, x: Tensor, y: Tensor) -> None:
        output = self.model(x)
        self.log(f"{stage}/loss", self.loss(output, y), prog_bar=True, batch_size=len(x))
        self._measure(stage, self.predictions(output), y)

    def _measure(self, stage: str, predictions: Tensor, y: Tensor) -> None:
        metric: Any = self.metrics[STAGES.index(stage)]
        metric.update(predictions, y)
        name = f"{stage}/{self.metric_name}"
        self.log(name, metric, on_step=False, on_epoch=True, prog_bar=stage != "train")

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
    """For a model that gives a score to each of `output_size` classes. `engine` is the loss's."""

    metric_name = "acc"

    def __init__(
        self,
        model: nn.Module,
        output_size: int,
        optimizer: OptimizerConfig | None = None,
        engine: str = "auto",
    ) -> None:
        accuracy = MulticlassAccuracy(output_size, average="micro", validate_args=False)
        super().__init__(model, CrossEntropyLoss(engine=engine), accuracy, optimizer)

    def predictions(self, output: Tensor) -> Tensor:
        return output.argmax(dim=1)


class Regression(Task):
    """For a model whose output has the targets' shape. The loss is the mean squared error."""

    metric_name = "mae"

    def __init__(
        self, model: nn.Module, optimizer: OptimizerConfig | None = None, engine: str = "auto"
    ) -> None:
        super().__init__(model, MSELoss(engine=engine), MeanAbsoluteError(), optimizer)
