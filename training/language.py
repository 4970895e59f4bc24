"""Language modelling, by truncated backpropagation through time."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from handgrad.conf.schema import OptimizerConfig
from handgrad.devices.random_state import random_state_kept
from handgrad.models.around_cells import cells_restored
from handgrad.models.layers import CrossEntropyLoss
from handgrad.models.recurrent.plain.nested import mapped
from handgrad.storage.named_tuples import has_names, named_like, without_names
from handgrad.training.classification import as_rows, certain_of_class_0
from handgrad.training.metrics import Perplexity
from handgrad.training.task import Score, Task


class LanguageModelling(Task):
    """Each batch goes on from the state that the batch before left, if the model can `carry` one.

    The state is detached in between, so the gradient stops at the batch's first step.
    """

    def __init__(
        self, model: nn.Module, optimizer: OptimizerConfig | None = None, engine: str = "auto"
    ) -> None:
        metrics = {"perplexity": Perplexity()}
        super().__init__(model, CrossEntropyLoss(engine=engine), metrics, optimizer, masked=False)
        self.states: dict[str, Any] = {}
        self._state_lacks_names = False  # it had named tuples, and has come from a checkpoint

    def output(self, stage: str, inputs: Sequence[Tensor], first: bool) -> Tensor:
        model: Any = self.model
        if not hasattr(model, "carry"):
            return model(*inputs)
        state = None if first else move_data_to_device(self.states[stage], self.device)
        if stage == "train" and self._state_lacks_names:
            self._state_lacks_names = False
            if state is not None:
                state = named_like(self._example_state(inputs), state)
        scores, state = model.carry(*inputs, state)
        self.states[stage] = mapped(Tensor.detach, state)
        return scores

    @torch.no_grad()
    def _example_state(self, inputs: Sequence[Tensor]) -> Any:
        model: Any = self.model
        with cells_restored(model), random_state_kept([self.device]):
            return model.carry(*inputs, None)[1]

    def position(self) -> dict[str, Any]:
        state = move_data_to_device(self.states.get("train"), torch.device("cpu"))
        stored = {"state": without_names(state), "state_had_names": has_names(state)}
        return super().position() | stored

    def set_position(self, position: dict[str, Any]) -> None:
        super().set_position(position)
        self.states["train"] = position["state"]
        self._state_lacks_names = position.get("state_had_names", False)

    def right_output(self, output: Tensor) -> Tensor:
        return certain_of_class_0(output)

    def score(self, output: Tensor, y: Tensor, masked: bool) -> Score:
        loss, targets = self.mean_loss(*as_rows(output, y), masked)
        # In place of answers and truths, `Perplexity` takes mean losses and their target counts.
        return Score(loss, targets, loss.detach()[None], targets[None])
