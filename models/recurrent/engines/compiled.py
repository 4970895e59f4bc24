"""engine="compiled": hands a cell's equations to the compiler, and runs its kernels."""

from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from handgrad.compiler import back_ends
from handgrad.compiler.derivatives import Wanted
from handgrad.compiler.graph import Graph, HandWritten, MatrixPart, Part, Shapes, Step, Value
from handgrad.compiler.request import Arrays, Request
from handgrad.compiler.schedule import Schedule
from handgrad.compiler.symbol import Program, record_program
from handgrad.models.recurrent.engines.call import Call, Operands, Outcome, Programs
from handgrad.models.recurrent.equations import Equations

Recorded = tuple[Program, Program | None] | str

W_IH, W_HH, W_HR = EVERY_MATRIX = range(3)
_WITH_X = Wanted(frozenset([0]), frozenset(EVERY_MATRIX))
_WITHOUT_X = Wanted(frozenset(), frozenset(EVERY_MATRIX))


def is_ready(call: Call, operands: Operands) -> bool:
    return back_ends.back_end(operands.x.device.type).is_ready(lambda: _request(call, operands))


def forward(call: Call, operands: Operands, keep: bool) -> Outcome:
    back_end = back_ends.back_end(operands.x.device.type)
    (output,), final, kept, states = back_end.forward(*_request(call, operands), keep)
    if call.recorder:
        call.recorder.forward(operands, states)
    return Outcome(output, tuple(final), kept)


def backward(
    call: Call,
    operands: Operands,
    kept: Sequence[Tensor],
    d_output: Tensor | None,
    d_final: Sequence[Tensor | None],
    x_needs_gradient: bool,
) -> Operands:
    wanted = _WITH_X if x_needs_gradient else _WITHOUT_X
    d, from_next_step = back_ends.back_end(operands.x.device.type).backward(
        *_request(call, operands), kept, [d_output], d_final, wanted
    )
    if call.recorder:
        dh, *d_others = from_next_step
        call.recorder.backward([dh if d_output is None else dh + d_output, *d_others])
    count = len(operands.per_unit)
    db_ih, db_hh = d.vectors[count:] or (None, None)
    dW_hr = None if operands.W_hr is None else d.matrices[W_HR]
    dW_ih, dW_hh, d_per_unit = d.matrices[W_IH], d.matrices[W_HH], tuple(d.vectors[:count])
    return Operands(d.inputs[0], dW_ih, dW_hh, db_ih, db_hh, dW_hr, d_per_unit, tuple(d.states))


def _request(call: Call, operands: Operands) -> tuple[Request, Arrays]:
    x, W_ih, W_hh, b_ih, b_hh, W_hr, per_unit, initial = operands
    has_bias = b_ih is not None
    schedule, numbers = compile_equations(
        call.equations, call.programs, x.shape[1], *W_hh.shape, has_bias
    )
    matrices = (W_ih, W_hh) if W_hr is None else (W_ih, W_hh, W_hr)
    vectors = (*per_unit, b_ih, b_hh) if has_bias else per_unit
    request = Request(schedule, numbers, call.steps, call.dtype, call.recorder is not None)
    return request, Arrays((x,), matrices, vectors, initial)


def record(equations: Equations) -> Recorded:
    """What `step` and `step_backward` compute now, or what they do that cannot be compiled."""
    try:
        step = record_program(equations.forward, equations.arguments)
        if equations.step_backward is None:
            return step, None
        return step, record_program(equations.backward, equations.backward_arguments)
    except Exception as error:  # whatever the cell's own code raises on meeting a symbol
        return str(error) if str(error).startswith("uses") else f"fails on symbols: {error}"


@lru_cache(maxsize=256)
def compile_equations(
    equations: Equations, programs: Programs, inputs: int, rows: int, h_size: int, has_bias: bool
) -> tuple[Schedule, tuple[float, ...]]:
    """The same step as in loop.py, as a graph. W_hh has the shape (rows, h_size)."""
    graph, numbers, hidden = Graph(), [], rows // len(equations.gates)
    sizes = (h_size, *[hidden] * (len(equations.states) - 1))
    previous = [graph.leaf("previous", size, k) for k, size in enumerate(sizes)]
    known = dict(zip(equations.previous, previous, strict=True))
    known |= {name: graph.leaf("vector", hidden, k) for k, name in enumerate(equations.parameters)}
    ax = graph.product(graph.leaf("input", inputs, 0), MatrixPart(W_IH), rows)
    ah = graph.product(previous[0], MatrixPart(W_HH), rows)
    halves = [(ax, equations.input_terms), (ah, equations.recurrent_terms)]
    for bias, (product, names) in enumerate(halves, start=len(equations.parameters)):
        for gate, name in enumerate(names):
            term = graph.slice(product, gate * hidden, hidden)
            if has_bias:
                term += graph.leaf("vector", hidden, bias, gate * hidden)
            known[name] = known[name] + term if name in known else term

    def number(value: float) -> Value:
        """Any number but a small whole one may be a setting, which must not need a new kernel."""
        if value in (-1, 0, 1, 2):
            return graph.constant(value)
        if value not in numbers:
            numbers.append(value)
        return graph.number(numbers.index(value))

    values = programs.forward.replay(graph, known, number)
    new = [graph.spread(values[name], hidden) for name in equations.states]

    def step_backward(incoming: Sequence[Value]) -> list[Value]:
        assert programs.backward is not None
        given = known | values | dict(zip(equations.incoming, incoming, strict=True))
        return list(programs.backward.replay(graph, given, number).values())

    arguments = tuple(known[name] for name in equations.arguments)
    hand_written = HandWritten(arguments, tuple(new), step_backward) if programs.backward else None
    matrices = [(rows, inputs), (rows, h_size)]
    if h_size != hidden:
        new[0] = graph.product(new[0], MatrixPart(W_HR), h_size)
        matrices.append((h_size, hidden))
    vectors = [hidden] * len(equations.parameters)
    if has_bias:
        vectors += [rows, rows]
    shapes = Shapes((inputs,), tuple(matrices), tuple(vectors), sizes, (h_size,))
    step = Step(
        graph, shapes, dict(zip(previous, new, strict=True)), {Part(0): new[0]}, hand_written
    )
    return Schedule(step), tuple(numbers)
