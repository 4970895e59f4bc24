"""What the LightningModules for all kinds of task share. Each wraps any nn.Module."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from handgrad.conf.schema import OptimizerConfig
from handgrad.devices.precision import has_float64
from handgrad.devices.transfer import send
from handgrad.errors import choose
from handgrad.gradients.clipping import clip_by_norm_
from handgrad.inputs.splits import Batch
from handgrad.training.masking import counts, masked_mean
from handgrad.training.metrics import MeanLoss
from handgrad.training.optimizers import OPTIMIZERS, SCHEDULES, Schedule, make_optimizer

STAGES = ("train", "val", "test")
FUSING_DEVICES = ("cpu", "cuda")  # where a fused optimizer is used


class Score(NamedTuple):
    """How a model did on one batch. The metrics compare `answers` with `truths`.

    A truth of −1 or NaN, and its answer, are left out of the metrics.
    """

    loss: Tensor  # the mean over the targets that count
    targets: Tensor  # how many targets count
    answers: Tensor
    truths: Tensor


class Task(LightningModule):
    """Logs `<stage>/loss` and each of its `metrics` for batches of (*inputs, y).

    With `masked`, training leaves out targets of −1 or NaN, as validation and the test always do.
    With a `baseline`, the test also scores that constant output.
    """

    higher_is_better = False  # whether a higher value of the task's metrics is a better one

    def __init__(
        self,
        model: nn.Module,
        loss: nn.Module,
        metrics: Mapping[str, Metric],
        optimizer: OptimizerConfig | None,
        masked: bool,
        baseline: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.loss = loss
        self.masked = masked
        self.baseline = baseline
        self.metric_names = list(metrics)
        self.metrics: Any = nn.ModuleDict()
        for stage in STAGES:
            if stage != "train":
                self.metrics[f"{stage}/loss"] = MeanLoss()
            for name, metric in metrics.items():
                self.metrics[f"{stage}/{name}"] = metric.clone()
        if baseline is not None:
            for name, metric in metrics.items():
                self.metrics[f"test/baseline_{name}"] = metric.clone()
        self.settings = optimizer or OptimizerConfig()
        choose("optimizer", self.settings.name, OPTIMIZERS)
        choose("schedule", self.settings.schedule, SCHEDULES)
        # The loss, answers and truths of each training step since the last one that was logged.
        self._recent: list[tuple[Tensor, Tensor, Tensor]] = []

    def setup(self, stage: str) -> None:
        if not has_float64(self.trainer.strategy.root_device):
            for metric in self.metrics.values():
                metric.set_dtype(torch.float32)

    def forward(self, *inputs: Tensor) -> Tensor:
        return _call(self.model, inputs)

    def output(self, stage: str, inputs: Sequence[Tensor], first: bool) -> Tensor:
        """The model's output for one batch. `first` is true for the first batch of an epoch."""
        return _call(self.model, inputs)

    def score(self, output: Tensor, y: Tensor, masked: bool) -> Score:
        raise NotImplementedError

    def right_output(self, output: Tensor) -> Tensor:
        """What one row of `output` would be if it were a perfect answer to the target 0."""
        return output.new_zeros(output.shape[1:])

    def mean_loss(self, output: Tensor, y: Tensor, masked: bool) -> tuple[Tensor, Tensor]:
        """The mean loss over the targets that count, and their number."""
        if masked:
            return masked_mean(self.loss, output, y, self.right_output)
        return self.loss(output, y), torch.full((), y.numel(), device=y.device)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        *inputs, y = batch
        under_ddp = self.trainer.world_size > 1
        output = self.output("train", inputs, first=batch_idx == 0)
        score = self.score(output, y, masked=self.masked or under_ddp)
        loss = score.loss
        if under_ddp:
            loss = self._mean_over_processes(loss, score.targets)
        self._recent.append((loss.detach(), score.answers, score.truths))
        return loss

    def _mean_over_processes(self, loss: Tensor, targets: Tensor) -> Tensor:
        """A loss whose value is the mean over the targets of all processes.

        Its gradient is this process's share of that mean's. DDP gives each process's gradient the
        same weight, so the loss is first scaled by how many of the targets this process has.
        """
        sums = torch.stack([loss.detach() * targets, targets.to(loss.dtype)])
        total_loss, total_targets = self.trainer.strategy.reduce(sums, reduce_op="sum")
        share = loss * targets * self.trainer.world_size / total_targets
        gradient_only = share - share.detach()  # Its value is zero.
        return gradient_only + total_loss / total_targets

    def position(self) -> dict[str, Any]:
        """What this process needs to go on from the middle of an epoch."""
        states = {}
        if not self.trainer.is_last_batch:
            for name in self.metric_names:
                states[name] = self.metrics[f"train/{name}"].metric_state
        return move_data_to_device({"recent": self._recent, "metrics": states}, torch.device("cpu"))

    def set_position(self, position: dict[str, Any]) -> None:
        self._recent = [
            (send(loss, self.device), send(answers, self.device), send(truths, self.device))
            for loss, answers, truths in position["recent"]
        ]
        for name, state in position["metrics"].items():
            metric = self.metrics[f"train/{name}"]
            for key in metric.metric_state:
                setattr(metric, key, send(state[key], self.device))

    def is_logging_step(self) -> bool:
        """Logging costs as much as a small model's step, and waits for a GPU. So it is rare."""
        every = getattr(self.trainer, "log_every_n_steps", 0) or 50
        return (self.global_step + 1) % every == 0 or self.trainer.is_last_batch

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Log all the steps since the last logging step."""
        # The list is empty for a second optimizer, and for a subclass with its own training_step.
        if not self.is_logging_step() or not self._recent:
            return
        losses, answers, truths = zip(*self._recent, strict=True)
        self._recent.clear()
        # Lightning reads the progress bar's numbers again at every step, so they go to the CPU.
        self.log("train/loss", torch.stack(losses).mean().cpu(), prog_bar=True)
        self.log("train/lr", optimizer.param_groups[0]["lr"])
        self._measure("train/", torch.cat(answers), torch.cat(truths))
        for name in self.metric_names:
            self.log(f"train/{name}", self.metrics[f"train/{name}"], on_step=False, on_epoch=True)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("val", batch, batch_idx)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate("test", batch, batch_idx)

    def _evaluate(self, stage: str, batch: Batch, batch_idx: int) -> None:
        *inputs, y = batch
        output = self.output(stage, inputs, first=batch_idx == 0)
        score = self.score(output, y, masked=True)
        self.metrics[f"{stage}/loss"].update(score.loss, score.targets)
        self._measure(f"{stage}/", score.answers, score.truths)
        if stage == "test" and self.baseline is not None:
            guess = self.score(send(self.baseline, y.device).expand_as(output), y, masked=True)
            self._measure("test/baseline_", guess.answers, guess.truths)
        if batch_idx == 0:
            self._log_at_epoch_end(stage)

    def _log_at_epoch_end(self, stage: str) -> None:
        """Lightning computes a logged `Metric` when the epoch ends, so one call is enough."""
        in_progress_bar = ("val/loss", f"val/{self.metric_names[0]}")
        for name, metric in self.metrics.items():
            if name.startswith(stage):
                self.log(name, metric, prog_bar=name in in_progress_bar)

    def _measure(self, prefix: str, answers: Tensor, truths: Tensor) -> None:
        known = counts(truths)
        if not known.all():
            answers, truths = answers[known], truths[known]
        if len(truths) == 0:
            return
        for name in self.metric_names:
            self.metrics[prefix + name].update(answers, truths)

    def _can_fuse_optimizer(self) -> bool:
        """A fused optimizer is faster, because it updates the weights in one pass over memory."""
        # It would unscale float16 gradients inside its step, which is too late for clipping.
        scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        real = all(p.is_floating_point() for p in self.parameters())
        sparse = any(getattr(module, "sparse", False) is True for module in self.modules())
        return self.device.type in FUSING_DEVICES and real and not scaled and not sparse

    def configure_optimizers(self) -> Any:
        fused = True if self._can_fuse_optimizer() else None  # None leaves the choice to torch.
        optimizer = make_optimizer(self.model, self.settings, fused=fused)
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


def _call(model: nn.Module, inputs: Sequence[Any]) -> Tensor:
    """A batch's lengths come on the CPU. They join x, unless the model asks for them there."""
    x, *others = inputs
    # A user's own loader may give inputs that are not tensors.
    if torch.is_tensor(x) and not getattr(model, "lengths_on_cpu", False):
        others = [send(other, x.device) if torch.is_tensor(other) else other for other in others]
    return model(x, *others)
