"""A module to check, and one forward and backward pass through it."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]


@dataclass
class Subject:
    module: nn.Module
    twin: nn.Module | None  # torch.nn's equal, holding the same weights
    inputs: Tensors  # "input", and for a recurrent module "initial h", "initial c", ...
    call: Callable[[nn.Module, Tensors], Tensors]  # gives "output", and "final h", ...
    timed: bool = False  # whether "input" and "output" are (time, batch, features)
    no_twin: str | None = None  # why there is none

    def scaled(self, factor: float) -> "Subject":
        inputs = {n: factor * x if x.is_floating_point() else x for n, x in self.inputs.items()}
        return replace(self, inputs=inputs)

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        for module in filter(None, (self.module, self.twin)):
            module.to(device, dtype)
        for name, x in self.inputs.items():
            self.inputs[name] = x.to(device, dtype if x.is_floating_point() else None)


class Trial:
    """A copy of `module` and of the subject's inputs, in one dtype, with a loss L to differentiate.

    L weights every output by a fixed random number, so a wrong gradient has nowhere to hide.
    """

    def __init__(self, subject: Subject, module: nn.Module, dtype: torch.dtype) -> None:
        self.call, self.module = subject.call, deepcopy(module).to(dtype)
        self.inputs = {
            name: x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x
            for name, x in subject.inputs.items()
        }
        everything = self.inputs | dict(self.module.named_parameters())
        self.variables = {name: x for name, x in everything.items() if x.requires_grad}
        self.loss_weights: Tensors = {}

    def forward(self) -> tuple[Tensor, Tensors]:
        torch.default_generator.manual_seed(0)  # the same dropout masks every time
        outputs = self.call(self.module, self.inputs)
        if not self.loss_weights:
            generator = torch.Generator().manual_seed(1)
            for name, y in outputs.items():  # bfloat16 numbers are exact in the other dtypes
                self.loss_weights[name] = torch.randn(y.shape, generator=generator).bfloat16().to(y)
        losses = [(self.loss_weights[name] * y).sum() for name, y in outputs.items()]
        return torch.stack(losses).sum(), outputs

    def results(self) -> Tensors:
        """Every output, and "dL/d(name)" for every input and parameter."""
        loss, outputs = self.forward()
        gradients = torch.autograd.grad(loss, list(self.variables.values()), materialize_grads=True)
        outputs |= dict(zip(map(gradient_name, self.variables), gradients, strict=True))
        return {name: value.detach() for name, value in outputs.items()}


def gradient_name(variable: str) -> str:
    return f"dL/d({variable})"


def errors(ours: Tensor, right: Tensor) -> Tensor:
    """Each element's error, relative to the largest right value if that is above 1."""
    if ours.shape != right.shape:
        return torch.full_like(right, torch.inf)
    difference = (ours.double() - right.double()).abs() / right.abs().max().clamp(min=1)
    return difference.nan_to_num(nan=torch.inf, posinf=torch.inf)
