"""Hands an engine's own backward pass to autograd."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from handgrad.compiler.request import Operands, Outcome, or_zeros
from handgrad.models.hand_derived import batched, refuse_double_backward
from handgrad.models.recurrent.engines.call import Call, Engine
from handgrad.models.recurrent.engines.guard import version
from handgrad.models.recurrent.engines.loop import by_autograd


def run(engine: Engine | None, call: Call, operands: Operands) -> Outcome:
    if engine is None:
        return by_autograd(call, operands)
    flat = operands.flat()
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in flat):
        output, *final = _ThroughTime.apply(engine, call, *flat)
        return Outcome(output, tuple(final))
    return engine.forward(call, operands, keep=False)


class _ThroughTime(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, engine: Engine, call: Call, *flat: Any) -> tuple[Tensor, ...]:
        operands = Operands.from_flat(flat, len(call.equations.states))
        output, final, kept = engine.forward(call, operands, keep=True)
        ctx.engine, ctx.call = engine, call
        ctx.save_for_backward(*flat, *kept)  # not the output, which callers may edit in place
        ctx.set_materialize_grads(False)
        return output, *final

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        call, needed, saved = ctx.call, ctx.needs_input_grad[2:], ctx.saved_tensors
        operands = Operands.from_flat(saved[: len(needed)], len(call.equations.states))
        # A view may hold its minus sign apart from its numbers, where no kernel would see it.
        d_output, *d_final = (None if d is None else d.resolve_neg() for d in incoming)
        again = call.engine == "auto" and (torch.is_grad_enabled() or batched(incoming))
        with without_autocast(operands.x.device):
            if (again or call.programs is None) and version(call.equations) != call.version:
                raise RuntimeError(
                    "something that the cell reads changed between the forward and the backward "
                    "pass: change it after backward(), or use engine='autograd'"
                )
            if again:
                return (
                    None,
                    None,
                    *_differentiable(
                        call, operands, needed, *or_zeros(operands, d_output, d_final)
                    ),
                )
            refuse_double_backward(call.engine, incoming)
            kept = saved[len(needed) :]
            gradients = ctx.engine.backward(
                call, operands, kept, d_output, d_final, needed[0]
            ).flat()
        return None, None, *(g if need else None for g, need in zip(gradients, needed, strict=True))


def _differentiable(
    call: Call,
    operands: Operands,
    needed: tuple[bool, ...],
    d_output: Tensor,
    d_final: tuple[Tensor, ...],
) -> list[Tensor | None]:
    """Run the steps again, this time where autograd sees them."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        operands = operands.map(lambda tensor: tensor.view_as(tensor))  # apart, even if tied
        output, final, _ = by_autograd(call, operands)
    wanted = [tensor for tensor, need in zip(operands.flat(), needed, strict=True) if need]
    found = iter(
        torch.autograd.grad(
            [output, *final], wanted, [d_output, *d_final], create_graph=again, allow_unused=True
        )
    )
    return [next(found) if need else None for need in needed]


def autocasting(device: torch.device) -> bool:
    return (
        torch._C._is_any_autocast_enabled()
        and torch.amp.is_autocast_available(device.type)
        and torch.is_autocast_enabled(device.type)
    )


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """The engines choose their own precision."""
    return torch.autocast(device.type, enabled=False) if autocasting(device) else nullcontext()
