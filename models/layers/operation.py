"""How a layer's hand-written forward and backward equations reach PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from handgrad.errors import UserError, unknown
from handgrad.models.hand_derived import refuse_double_backward, refuse_transforms
from handgrad.models.layers.proven import Written

ENGINES = ("auto", "autograd", "manual")

Result = tuple[Tensor, tuple[Any, ...]]
"""What a forward function returns: its output, and what its backward function needs."""


@dataclass
class Operation:
    """One differentiable function, three ways.

    `forward(*inputs)` returns `(output, kept)`. `backward(d_output, *kept)` returns the gradients
    of the leading inputs, in order. `kernel(*inputs)` is torch's own version of both.
    """

    forward: Callable[..., Result]
    backward: Callable[..., tuple[Tensor, ...]]
    kernel: Callable[..., Tensor]

    def __post_init__(self) -> None:
        self.written_forward = Written(self.forward)
        self.written_backward = Written(self.backward)

    def engine_for(self, asked: str) -> str:
        """`auto` takes torch's kernel only while neither written function has been edited."""
        if asked in ("autograd", "manual"):
            return asked
        if self.written_backward.is_edited():
            return "manual"
        if self.written_forward.is_edited():
            return "autograd"  # the written derivative is still the old function's
        return "torch"

    def __call__(self, asked: str, *inputs: Any) -> Tensor:
        engine = self.engine_for(asked)
        if engine == "torch":
            return self.kernel(*inputs)
        if engine == "autograd":
            return self.forward(*inputs)[0]
        refuse_transforms(engine)
        return _Manual.apply(self, *inputs)


class Layer(nn.Module):
    """A module with a choice of engine for its `operation`."""

    operation: Operation

    def __init__(self, *, engine: str = "auto") -> None:
        super().__init__()
        if engine == "compiled":
            raise UserError("only recurrent layers have engine 'compiled': use 'auto' or 'manual'")
        if engine not in ENGINES:
            raise unknown("engine", engine, ENGINES)
        self.engine = engine

    @property
    def engine_used(self) -> str:
        """`autograd`, `manual`, or `torch` for torch's own kernel."""
        return self.operation.engine_for(self.engine)


class _Manual(torch.autograd.Function):
    """Gives autograd an operation's hand-written backward in place of its own."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, *inputs: Any) -> Tensor:
        output, kept = operation.forward(*inputs)
        # save_for_backward notices in-place edits and frees memory, but takes tensors only.
        ctx.save_for_backward(*(item if torch.is_tensor(item) else None for item in kept))
        ctx.plain = [None if torch.is_tensor(item) else item for item in kept]
        ctx.operation = operation
        # Autograd lets nobody edit a view that was made inside a Function.
        return output.clone() if output._is_view() else output

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("manual", d_outputs)
        (d_output,) = d_outputs
        if d_output.is_complex():
            raise RuntimeError("engine='manual' is for real numbers: use engine='autograd'")
        kept = list(ctx.plain)
        for place, tensor in enumerate(ctx.saved_tensors):
            if tensor is not None:  # under autocast, kept tensors come in mixed precisions
                kept[place] = tensor.to(d_output.dtype) if tensor.is_floating_point() else tensor
        gradients = iter(ctx.operation.backward(d_output, *kept))
        every = [next(gradients, None) for _ in ctx.needs_input_grad[1:]]
        wanted = zip(every, ctx.needs_input_grad[1:], strict=True)
        return None, *(gradient if needed else None for gradient, needed in wanted)
