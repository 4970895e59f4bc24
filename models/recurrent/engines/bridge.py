"""Presents an engine's two passes in the form that `HandDerived` hands to autograd."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from handgrad.models.hand_derived import (
    HandDerived,
    Kept,
    backward_needs_autograd,
    double_backward_error,
    gradients_by_autograd,
)
from handgrad.models.recurrent.engines.call import Call, Engine, Operands, Outcome, or_zeros
from handgrad.models.recurrent.engines.guard import examine
from handgrad.models.recurrent.engines.loop import by_autograd


def run(engine: Engine | None, call: Call, operands: Operands) -> Outcome:
    if engine is None:
        return by_autograd(call, operands)
    flat = operands.flat()
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in flat):
        output, *final = HandDerived.apply(ThroughTime(engine, call), *flat)
        return Outcome(output, tuple(final))
    return engine.forward(call, operands, keep=False)


class ThroughTime(NamedTuple):
    """One call of an engine, as a `Derivation`. Its inputs are the flattened operands."""

    engine: Engine
    call: Call

    def run_forward(self, inputs: Sequence[Any]) -> tuple[tuple[Tensor, ...], Kept]:
        operands = Operands.from_flat(inputs, len(self.call.equations.states))
        output, final, kept = self.engine.forward(self.call, operands, keep=True)
        # The output is not kept, because callers may edit it in place.
        return (output, *final), Kept((*inputs, *kept))

    def run_backward(
        self, d_outputs: Sequence[Tensor | None], kept: Kept, needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        call, input_count = self.call, len(needed)
        saved: Sequence[Any] = kept.tensors
        operands = Operands.from_flat(saved[:input_count], len(call.equations.states))
        # A view may hold its minus sign apart from its numbers, where no kernel would see it.
        d_output, *d_final = [None if d is None else d.resolve_neg() for d in d_outputs]
        with without_autocast(operands.x.device):
            if backward_needs_autograd(d_outputs):
                if call.engine != "auto":
                    raise double_backward_error(call.engine)
                _require_same_cell(call)
                d_output, d_last = or_zeros(operands, d_output, d_final)
                return gradients_by_autograd(
                    self._again, operands.flat(), [d_output, *d_last], needed
                )
            if call.programs is None:  # the manual engine is about to call step_backward
                _require_same_cell(call)
            gradients = self.engine.backward(
                call, operands, saved[input_count:], d_output, d_final, x_needs_gradient=needed[0]
            )
        return gradients.flat()

    def _again(self, inputs: Sequence[Any]) -> list[Tensor]:
        operands = Operands.from_flat(inputs, len(self.call.equations.states))
        output, final, _ = by_autograd(self.call, operands)
        return [output, *final]


def _require_same_cell(call: Call) -> None:
    if examine(call.equations).version != call.version:
        raise RuntimeError(
            "something that the cell reads changed between the forward and the backward "
            "pass: change it after backward(), or use engine='autograd'"
        )


def autocasting(device: torch.device) -> bool:
    device_type = device.type
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """The engines choose their own precision."""
    return torch.autocast(device.type, enabled=False) if autocasting(device) else nullcontext()
