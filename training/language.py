"""Language modelling, by truncated backpropagation through time."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from handgrad.conf.schema import OptimizerConfig
from handgrad.models.layers import CrossEntropyLoss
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

    def output(self, stage: str, inputs: Sequence[Tensor], first: bool) -> Tensor:
        model: Any = self.model
        if not hasattr(model, "carry"):
            return model(*inputs)
        state = None if first else move_data_to_device(self.states[stage], self.device)
        scores, state = model.carry(*inputs, state)
        if isinstance(state, tuple):
            self.states[stage] = tuple(tensor.detach() for tensor in state)
        else:
            self.states[stage] = state.detach()
        return scores

    def position(self) -> dict[str, Any]:
        state = move_data_to_device(self.states.get("train"), torch.device("cpu"))
        return super().position() | {"state": state}

    def set_position(self, position: dict[str, Any]) -> None:
        super().set_position(position)
        self.states["train"] = position["state"]

    def right_output(self, output: Tensor) -> Tensor:
        return certain_of_class_0(output)

    def score(self, output: Tensor, y: Tensor, masked: bool) -> Score:
        loss, targets = self.mean_loss(*as_rows(output, y), masked)
        # In place of answers and truths, `Perplexity` takes mean losses and their target counts.
        return Score(loss, targets, loss.detach()[None], targets[None])
