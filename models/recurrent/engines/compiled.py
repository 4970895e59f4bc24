"""engine="compiled": hands a cell's equations to the compiler, and runs its kernels."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from handgrad.compiler.program import Program, Programs, record_program
from handgrad.compiler.request import Operands, Outcome, Request
from handgrad.models.recurrent.engines.call import Call
from handgrad.models.recurrent.equations import Equations


def forward(call: Call, operands: Operands, keep: bool) -> Outcome:
    return _back_end(operands.x.device.type).forward(_request(call), operands, keep)


def backward(
    call: Call,
    operands: Operands,
    kept: Sequence[Tensor],
    d_output: Tensor | None,
    d_final: Sequence[Tensor | None],
    x_needs_gradient: bool,
) -> Operands:
    back_end = _back_end(operands.x.device.type)
    return back_end.backward(_request(call), operands, kept, d_output, d_final, x_needs_gradient)


def _request(call: Call) -> Request:
    assert call.programs is not None
    return Request(call.programs, call.steps, call.dtype, call.recorder)


@cache
def _back_end(device_type: str) -> Any:
    """Numba and Triton are slow to import, so each waits until it is needed."""
    return import_module(f"handgrad.compiler.{device_type}")


def record(equations: Equations) -> tuple[Program, Program] | str:
    """What `step` and `step_backward` compute now, or what they use that cannot be compiled."""
    arguments, backward_arguments = equations.arguments, equations.backward_arguments
    try:
        step = record_program(equations.forward, arguments, equations.stored)
        step_backward = record_program(equations.backward, backward_arguments, arguments)
    except Exception as error:  # whatever the cell's own code raises on meeting a symbol
        return str(error)
    return step, step_backward


def programs(equations: Equations, step: Program, step_backward: Program) -> Programs:
    separate = [place for place, gate in enumerate(equations.gates) if gate in equations.separate]
    shared = [place for place in range(len(equations.gates)) if place not in separate]
    slots = [equations.input_terms[gate] for gate in separate + shared]
    slots += [equations.recurrent_terms[gate] for gate in separate]
    return Programs(
        forward=step,
        backward=step_backward,
        states=tuple(equations.states),
        previous=equations.previous,
        incoming=equations.incoming,
        parameters=tuple(equations.parameters),
        input_terms=equations.input_terms,
        recurrent_terms=equations.recurrent_terms,
        kept=equations.stored[len(equations.states) :],
        slots=tuple(slots),
        slot_gates=(*separate, *shared, *separate),
    )
