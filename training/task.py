"""What the LightningModules for all kinds of task share. Each wraps any nn.Module."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from lightning.fabric.utilities.apply_func import move_data_to_device
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from handgrad.conf.schema import OptimizerConfig
from handgrad.errors import choose
from handgrad.gradients.clipping import clip_by_norm_
from handgrad.inputs.splits import Batch
from handgrad.training.metrics import MeanLoss
from handgrad.training.optimizers import OPTIMIZERS, SCHEDULES, Schedule, make_optimizer

STAGES = ("train", "val", "test")


class Score(NamedTuple):
    loss: Tensor  # the mean over the targets that count
    targets: int  # how many those are
    answers: Tensor  # the metrics' two arguments
    truths: Tensor


class Task(LightningModule):
    """Logs `<stage>/loss` and each of its `metrics` for batches of (*inputs, y).

    With `masked`, training leaves out targets of −1 or NaN, as validation and the test always do.
    With a `baseline`, the test also scores that constant output.
    """

    higher_is_better = False  # of the first metric

    def __init__(
        self, model: nn.Module, loss: nn.Module, metrics: Mapping[str, Metric],
        optimizer: OptimizerConfig | None, masked: bool, baseline: Tensor | None = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.model, self.loss, self.masked, self.baseline = model, loss, masked, baseline
        self.metric_names = list(metrics)
        self.metrics: Any = nn.ModuleDict()
        for stage in STAGES:
            mean = {} if stage == "train" else {"loss": MeanLoss()}
            for name, metric in {**mean, **metrics}.items():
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

    def score(self, output: Tensor, y: Tensor, masked: bool) -> Score:
        raise NotImplementedError

    def mean_loss(self, output: Tensor, y: Tensor) -> Tensor:
        """Under DDP a process may have no target that counts, and must still run backward."""
        return self.loss(output, y) if len(y) else output.sum()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        *inputs, y = batch
        shared = self.trainer.world_size > 1
        score = self.score(self.output("train", inputs, batch_idx == 0), y, self.masked or shared)
        loss = self._shared(score.loss, score.targets) if shared else score.loss
        self._recent.append((loss.detach(), score.answers, score.truths))
        return loss

    def _shared(self, loss: Tensor, count: int) -> Tensor:
        """The mean over all processes' targets, with this process's part of its gradient.

        DDP averages the processes, so each must first weigh as much as its targets do.
        """
        sums = torch.stack([loss.detach() * count, loss.new_tensor(count)])
        total, targets = self.trainer.strategy.reduce(sums, reduce_op="sum")
        mine = loss * count * self.trainer.world_size / targets
        return mine - mine.detach() + total / targets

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
        if not self._recent:  # a second optimizer's turn, or a subclass with its own training_step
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
        output = self.output(stage, inputs, batch_idx == 0)
        score = self.score(output, y, masked=True)
        self.metrics[f"{stage}/loss"].update(score.loss, torch.tensor(score.targets))
        self._measure(f"{stage}/", score.answers, score.truths)
        if stage == "test" and self.baseline is not None:
            guess = self.score(self.baseline.to(y.device).expand_as(output), y, masked=True)
            self._measure("test/baseline_", guess.answers, guess.truths)
        for name, metric in self.metrics.items() if batch_idx == 0 else ():
            if name.startswith(stage):
                self.log(name, metric, prog_bar=name in ("val/loss", f"val/{self.metric_names[0]}"))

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
        schedule = Schedule(optimizer, self.settings, steps if steps > 0 else inf)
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
