"""Optimizers and learning-rate schedules, by name."""

from collections.abc import Callable
from math import cos, pi
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from handgrad.conf.schema import OptimizerConfig
from handgrad.errors import choose
from handgrad.private_apis.torch_devices import skip_graph_capture_check

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "sgd": SGD,
    "adam": lambda groups, momentum, **rest: Adam(groups, betas=(momentum, 0.999), **rest),
    "adamw": lambda groups, momentum, **rest: AdamW(groups, betas=(momentum, 0.999), **rest),
}


def _in_steps(done: float) -> float:
    if done < 0.5:
        return 1.0
    if done < 0.75:
        return 0.1
    return 0.01


# Each takes the share of training that is done, and gives the share of the full learning rate.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "cosine": lambda done: (1 + cos(pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "step": _in_steps,
}


def make_optimizer(model: nn.Module, config: OptimizerConfig, **options: Any) -> Optimizer:
    """W ← W − α (∂loss/∂W + λW) for matrices and kernels. Biases and other vectors have λ = 0."""
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    kind = choose("optimizer", config.name, OPTIMIZERS)
    optimizer = kind(groups, lr=config.lr, momentum=config.momentum, **options)
    optimizer.register_load_state_dict_post_hook(_lay_out_like_the_weights)
    if all(p.is_cpu for p in parameters):
        skip_graph_capture_check(optimizer)
    return optimizer


def _lay_out_like_the_weights(optimizer: Optimizer) -> None:
    """Store each loaded moment in the same memory order as its weight.

    A fused optimizer pairs a weight's numbers with its moments' by their places in memory. A
    checkpoint keeps the order that its own run had, and another engine may use another order.
    """
    for parameter, state in optimizer.state.items():
        for name, moment in state.items():
            if torch.is_tensor(moment) and moment.dim() > 1:
                state[name] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)


class Schedule(LambdaLR):
    """The configured warm-up and shape, over `steps` steps."""

    def __init__(self, optimizer: Optimizer, config: OptimizerConfig, steps: float) -> None:
        shape = choose("schedule", config.schedule, SCHEDULES)
        warmup = int(config.warmup * steps) if config.warmup else 0

        def share(step: int) -> float:
            if step < warmup:
                return (step + 1) / (warmup + 1)
            return shape(min((step - warmup) / (steps - warmup), 1))

        super().__init__(optimizer, share)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Only the step is taken over: a resumed run may have another rate or length."""
        super().load_state_dict(state_dict | {"base_lrs": self.base_lrs})
        for group, rate, share in zip(
            self.optimizer.param_groups, self.base_lrs, self.lr_lambdas, strict=True
        ):
            group.update(lr=rate * share(self.last_epoch), initial_lr=rate)
