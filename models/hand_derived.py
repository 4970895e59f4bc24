"""The bridge from a hand-derived backward pass to autograd, for layers and time loops alike.

A hand-derived pass gives first derivatives, in reverse mode. Anything else is refused here.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from handgrad.private_apis.torch_autograd import is_batched, is_transforming


class Derivation(Protocol):
    """A forward pass, and the backward pass that was derived from it."""

    def run_forward(self, inputs: Sequence[Any]) -> tuple[tuple[Tensor, ...], Sequence[Any]]:
        """The outputs, and whatever the backward pass needs to have kept."""

    def run_backward(
        self, d_outputs: Sequence[Tensor | None], kept: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """The gradients of the leading inputs. `needed` says which of them anyone will use.

        The gradient of an output that the loss did not use arrives as None.
        """


class HandDerived(torch.autograd.Function):
    """`HandDerived.apply(derivation, *inputs)` runs the derivation inside autograd's graph."""

    @staticmethod
    def forward(ctx: Any, derivation: Derivation, *inputs: Any) -> tuple[Tensor, ...]:
        outputs, kept = derivation.run_forward(inputs)
        # save_for_backward notices in-place edits and frees memory, but it takes tensors only.
        ctx.save_for_backward(*[item if isinstance(item, Tensor) else None for item in kept])
        ctx.others = [None if isinstance(item, Tensor) else item for item in kept]
        ctx.derivation = derivation
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        kept = [other if tensor is None else tensor for tensor, other in pairs]
        needed = ctx.needs_input_grad[1:]
        gradients: list[Tensor | None] = [None] * len(needed)
        for place, gradient in enumerate(ctx.derivation.run_backward(d_outputs, kept, needed)):
            if needed[place]:
                gradients[place] = gradient
        return None, *gradients  # the derivation itself has no gradient


def under_transform() -> bool:
    """Whether torch.func, forward-mode differentiation or a tracer must see each operation."""
    return is_transforming() or torch.jit.is_tracing() or torch.compiler.is_exporting()


def refuse_transforms(engine: str) -> None:
    if under_transform():
        raise RuntimeError(
            f"engine={engine!r} does not support torch.func, forward-mode gradients or tracing: "
            "use engine='autograd'"
        )


def backward_needs_autograd(d_outputs: Sequence[Tensor | None]) -> bool:
    """Whether the running backward pass is itself being differentiated, or runs under vmap."""
    if torch.is_grad_enabled():  # inside a backward pass, this means create_graph=True
        return True
    return any(is_batched(d) for d in d_outputs if d is not None)


def double_backward_error(engine: str) -> RuntimeError:
    return RuntimeError(
        f"engine={engine!r} does not support double backward (create_graph=True) or batched "
        "gradients: use engine='autograd'"
    )
