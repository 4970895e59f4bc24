"""The bridge from a hand-derived backward pass to autograd, for layers and time loops alike.

A hand-derived pass gives first derivatives, in reverse mode. Anything else is refused here.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from handgrad.private_apis.torch_autograd import are_batched, is_transforming


class Kept(NamedTuple):
    """What a forward pass keeps for its backward pass."""

    tensors: Sequence[Tensor | None]  # autograd guards these against edits, and frees them
    others: Any = None


class Derivation(Protocol):
    """A forward pass, and the backward pass that was derived from it."""

    def run_forward(self, inputs: Sequence[Any]) -> tuple[tuple[Tensor, ...], Kept]: ...

    def run_backward(
        self, d_outputs: Sequence[Tensor | None], kept: Kept, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """A gradient or None for each input. `needed` says which of them anyone will use.

        The gradient of an output that the loss did not use arrives as None.
        """


class HandDerived(torch.autograd.Function):
    """`HandDerived.apply(derivation, *inputs)` runs the derivation inside autograd's graph."""

    @staticmethod
    def forward(ctx: Any, derivation: Derivation, *inputs: Any) -> tuple[Tensor, ...]:
        outputs, kept = derivation.run_forward(inputs)
        ctx.save_for_backward(*kept.tensors)
        ctx.derivation, ctx.others = derivation, kept.others
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        kept, needed = Kept(ctx.saved_tensors, ctx.others), ctx.needs_input_grad[1:]
        gradients = ctx.derivation.run_backward(d_outputs, kept, needed)
        wanted = [d if need else None for d, need in zip(gradients, needed, strict=True)]
        return None, *wanted  # the derivation itself has no gradient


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
    return are_batched(d_outputs)


def gradients_by_autograd(
    forward: Callable[[Sequence[Any]], Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    d_outputs: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Run a forward pass again, this time where autograd sees it, and let it find the gradients."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # With a view for each input, two that share one weight get a gradient each.
        views: list[Any] = [None if x is None else x.view_as(x) for x in inputs]
        pairs = zip(forward(views), d_outputs, strict=True)
    used = [(y, d) for y, d in pairs if d is not None and y.requires_grad]
    wanted = [view for view, need in zip(views, needed, strict=True) if need]
    gradients = torch.autograd.grad(
        [y for y, _ in used],
        wanted,
        [d for _, d in used],
        create_graph=create_graph,
        allow_unused=True,
    )
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needed]


def double_backward_error(engine: str) -> RuntimeError:
    return RuntimeError(
        f"engine={engine!r} does not support double backward (create_graph=True) or batched "
        "gradients: use engine='autograd'"
    )
