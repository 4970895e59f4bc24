"""Stops a run at the first loss that is not finite, before anything is saved from it."""

from functools import partial
from math import isfinite
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from handgrad.errors import UserError
from handgrad.gradients.diagnosis import finding, non_finite_remedy
from handgrad.gradients.diagnosis.findings import Remedy
from handgrad.inputs.splits import Batch
from handgrad.models import Recurrent
from handgrad.models.around_cells import modules_outside_cells
from handgrad.private_apis.torch_devices import can_skip_steps, skip_steps_while

# The batches of unchecked steps are kept. Beyond this many bytes of them, the check comes early.
MOST_KEPT = 2**28


class Diverged(UserError):
    def __init__(self, loss_name: str, where: str, step: int, remedy: Remedy) -> None:
        evidence = f"the {loss_name} is NaN or infinite, and such values first appear here"
        self.finding = finding("non_finite", where, step, evidence, remedy)
        super().__init__(f"the {loss_name} is not finite at step {step}, starting in {where}")


class _Unchecked(NamedTuple):
    step: int
    inputs: Batch
    loss: Tensor


class StopOnDivergence(Callback):
    """Raises `Diverged`, naming the first layer at fault. It expects a `Task`.

    Reading a loss from a GPU means waiting for it, so there the losses are read at logging steps
    and before a save. Meanwhile the GPU itself skips every update from the first bad loss on. The
    weights that gave that loss are therefore still there to be examined.
    """

    def __init__(self, lr: float) -> None:
        self.lr = lr
        self._inputs: Batch = ()  # of the current batch
        self._unchecked: list[_Unchecked] = []
        self._diverged: Tensor | None = None  # on the GPU: 1 from the first bad loss on, else 0

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        (optimizer,) = trainer.optimizers
        has_loss_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        if task.device.type != "cpu" and can_skip_steps(optimizer) and not has_loss_scaler:
            self._diverged = torch.zeros((), dtype=torch.float32, device=task.device)
            skip_steps_while(optimizer, self._diverged)

    def on_train_batch_start(
        self, trainer: Trainer, task: LightningModule, batch: Any, index: int
    ) -> None:
        self._inputs = batch[:-1]

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        task: LightningModule,
        batch: Any,
        index: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._inputs = batch[:-1]

    def on_before_backward(self, trainer: Trainer, task: LightningModule, loss: Tensor) -> None:
        loss = loss.detach()
        self._unchecked.append(_Unchecked(trainer.global_step, self._inputs, loss))
        if self._diverged is not None:
            self._diverged.masked_fill_(~loss.isfinite(), 1)

    def on_before_optimizer_step(self, trainer: Trainer, task: Any, optimizer: Optimizer) -> None:
        if self._diverged is None or task.is_logging_step() or self._bytes_kept() > MOST_KEPT:
            self._check(trainer, task)

    def on_save_checkpoint(
        self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._check(trainer, task)

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.callback_metrics["val/loss"].isfinite():
            self._stop("validation loss", trainer, task, self._inputs, trainer.global_step)

    def _bytes_kept(self) -> int:
        """An estimate, which takes every batch to be as large as the current one."""
        return len(self._unchecked) * self._inputs[0].nbytes

    def _check(self, trainer: Trainer, task: LightningModule) -> None:
        if self._diverged is None or self._diverged.item():
            for step, inputs, loss in self._unchecked:
                if not isfinite(loss.item()):
                    self._stop("loss", trainer, task, inputs, step)
        self._unchecked.clear()

    def _stop(
        self, loss_name: str, trainer: Trainer, task: LightningModule, x: Batch, step: int
    ) -> None:
        recurrent = any(isinstance(m, nn.RNNBase) for m in task.modules())
        plain = any(isinstance(m, Recurrent) for m in task.modules())
        remedy = non_finite_remedy(step, self.lr, recurrent, plain)
        with trainer.precision_plugin.forward_context():
            raise Diverged(loss_name, first_non_finite(task, x), step, remedy)


@torch.no_grad()
def first_non_finite(model: nn.Module, x: Batch) -> str:
    """The first module to give NaN or infinity on `x`."""
    affected = [] if all(tensor.isfinite().all() for tensor in x) else ["the input"]

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if torch.is_tensor(output) and not output.isfinite().all():
            affected.append(name)

    modules = modules_outside_cells(model).items()
    hooks = [m.register_forward_hook(partial(note, name)) for name, m in modules if name]
    model(*x)
    for hook in hooks:
        hook.remove()
    return affected[0] if affected else "the loss"
