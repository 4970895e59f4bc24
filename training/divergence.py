"""Stops a run at the first loss that is not finite, before anything is saved from it."""

from functools import partial
from math import isfinite
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from handgrad.errors import UserError
from handgrad.gradients.diagnosis import finding, non_finite_remedy
from handgrad.inputs.splits import Batch


class Diverged(UserError):
    def __init__(self, loss_name: str, where: str, step: int, lr: float, recurrent: bool) -> None:
        evidence = f"the {loss_name} is NaN or infinite, and such values first appear here"
        self.finding = finding(
            "non_finite", where, step, evidence, non_finite_remedy(step, lr, recurrent)
        )
        super().__init__(f"the {loss_name} is not finite at step {step}, starting in {where}")


class StopOnDivergence(Callback):
    """Raises `Diverged`, naming the first layer at fault. It expects batches of (*inputs, y)."""

    def __init__(self, lr: float) -> None:
        self.lr = lr
        self._inputs: Batch = ()  # of the current batch
        # For each batch since the last step: its inputs, its loss, and the event of its copy.
        self._unchecked: list[tuple[Batch, Tensor, Any]] = []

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
        """Start copying the loss to the CPU, and check it later, before the optimizer's step.

        On a GPU, the check then waits only for this copy, while the backward pass keeps running.
        """
        on_host = loss.detach().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None
        self._unchecked.append((self._inputs, on_host, copied))

    def on_before_optimizer_step(
        self, trainer: Trainer, task: LightningModule, optimizer: Optimizer
    ) -> None:
        for x, loss, copied in self._unchecked:
            if copied:
                copied.synchronize()
            if not isfinite(loss.item()):
                self._stop("loss", trainer, task, x)
        self._unchecked.clear()

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.callback_metrics["val/loss"].isfinite():
            self._stop("validation loss", trainer, task, self._inputs)

    def _stop(self, loss_name: str, trainer: Trainer, task: LightningModule, x: Batch) -> None:
        recurrent = any(isinstance(m, nn.RNNBase) for m in task.modules())
        with trainer.precision_plugin.forward_context():
            raise Diverged(
                loss_name, first_non_finite(task, x), trainer.global_step, self.lr, recurrent
            )


@torch.no_grad()
def first_non_finite(model: nn.Module, x: Batch) -> str:
    """The first module to give NaN or infinity on `x`."""
    affected = [] if all(tensor.isfinite().all() for tensor in x) else ["the input"]

    def note(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if torch.is_tensor(output) and not output.isfinite().all():
            affected.append(name)

    hooks = [
        m.register_forward_hook(partial(note, name)) for name, m in model.named_modules() if name
    ]
    model(*x)
    for hook in hooks:
        hook.remove()
    return affected[0] if affected else "the loss"
