"""Takes a plain cell through time: in a Python loop, or compiled from the first step that can be.

The step that is noted for the compiler is a real one. If the cell turns out not to be compilable,
the loop goes on from that step's results, so the cell is never called once too often.
"""

from collections.abc import Container, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from handgrad.compiler.graph import Obstacle
from handgrad.compiler.reading import Reading, read
from handgrad.compiler.reading.names import NamingTape
from handgrad.compiler.reading.surroundings import Surroundings
from handgrad.compiler.reading.tape import Tape, call_cell
from handgrad.compiler.steps import Steps
from handgrad.errors import UserError
from handgrad.models.recurrent.engines.loop import joined, running, updated
from handgrad.models.recurrent.plain import compiled
from handgrad.models.recurrent.plain.forms import Form
from handgrad.models.recurrent.plain.nested import leaves, mapped, outline, refilled, tensors
from handgrad.models.recurrent.recording import Recording

# A first step may differ from the rest: it may make its own state, or a mask that it keeps.
TRIES = 2

Kind = TypeVar("Kind", bound=Tape)


class Stepping:
    """One direction of one layer, in one call."""

    def __init__(self, cell: nn.Module, form: Form, x: Tensor, steps: Steps, state: Any) -> None:
        self.cell, self.form, self.x, self.steps, self.state = cell, form, x, steps, state
        self.t = 0  # the next step
        self._outputs: list[Any] = []

    def results(self) -> tuple[Any, Any]:
        """The output for every row, and the final state."""
        if len(self._outputs) == 1:
            return self._outputs[0], self.state
        return refilled(self._outputs[0], joined(list(map(tensors, self._outputs)))), self.state

    def _rest(self) -> Tensor:
        return self.x[self.steps.starts[self.t] :] if self.t else self.x

    def _state_for(self, count: int) -> Any:
        """Without the rows of the sequences that have ended."""
        if count == self.steps.batch:
            return self.state
        if any(state.shape[:1] != (self.steps.batch,) for state in tensors(self.state)):
            raise UserError("packed input needs a state whose tensors all have the batch first")
        return refilled(self.state, running(tensors(self.state), count))

    def _advance(self, output: Any, state: Any, count: int, steps: int = 1) -> None:
        if count < self.steps.batch:
            state = refilled(state, updated(tensors(self.state), tensors(state)))
        self._outputs.append(output)
        self.state, self.t = state, self.t + steps

    def loop(self) -> None:
        for x_t in self._rest().split(self.steps.batch_sizes[self.t :].tolist()):
            result = self.cell(*self.form.arguments(self.cell, x_t, self._state_for(len(x_t))))
            self._advance(*self.form.split(result), len(x_t))

    def loop_for_trace(self, recording: Recording) -> None:
        by_step: list[dict[str, Tensor]] = []
        for x_t in self.steps.split(self.x):
            tape, output, state = self._noted(NamingTape, x_t, self._state_for(len(x_t)))
            self._advance(output, state, len(x_t))
            new = [
                s for s in tensors(state) if s.shape[:1] == x_t.shape[:1] and s.is_floating_point()
            ]
            names = tape.names(new)
            gates = tape.gates(names, new)
            values = {name: tape.tensors[place] for place, name in (names | gates).items()}
            states = [names[tape.place(s)] for s in new]
            if not by_step:
                recording.states, recording.gates = (
                    list(dict.fromkeys(states)),
                    list(gates.values()),
                )
            values |= (
                dict(zip(recording.states, new, strict=False))
                if len(set(states)) == len(new)
                else {}
            )
            by_step.append({k: y for k, y in values.items() if y.shape[:1] == x_t.shape[:1]})
        common = [name for name in by_step[0] if _is_alike_at_every_step(name, by_step)]
        recording.states = [name for name in recording.states if name in common]
        recording.gates = [name for name in recording.gates if name in common]
        recording.watch([{name: values[name] for name in common} for values in by_step])

    def _noted(
        self, kind: type[Kind], x_t: Tensor, state: Any, known: Container[int] = ()
    ) -> tuple[Kind, Any, Any]:
        return noted_step(kind, self.cell, self.form, x_t, state, known)

    def try_compiled(self, surroundings: Surroundings, may_fall_back: bool) -> str | None:
        """Run all further steps compiled. If that cannot be, run one step, and say why."""
        steps = self.steps.after(self.t)
        rest, before = self._rest(), self._state_for(steps.batch)
        tape, output, state = self._noted(Tape, rest[: steps.batch], before, surroundings.tensors)
        try:
            reading = _read_step(surroundings, tape, before, output, state)
            if not steps.equal:
                self._check_smaller_batch(surroundings, tape, reading, int(steps.batch_sizes[-1]))
            like = [*tensors(output), *tensors(state)]
            results = compiled.run(reading, tape, rest, tensors(before), steps, like, may_fall_back)
        except Obstacle as obstacle:
            self._advance(output, state, steps.batch)
            return str(obstacle)
        outputs = len(tensors(output))
        output, state = refilled(output, results[:outputs]), refilled(state, results[outputs:])
        self._advance(output, state, steps.batch, steps.count)
        return None

    def _check_smaller_batch(
        self, surroundings: Surroundings, tape: Tape, reading: Reading, count: int
    ) -> None:
        """Packed sequences end one by one, and the cell must do the same for those that go on."""
        depends = Obstacle("depends on the size of the batch, which packed input changes")
        if reading.is_tied_to_batch:
            raise depends
        before = mapped(lambda state: state[:count], self.state)
        other_tape, output, state = self._noted(Tape, self._rest()[:count], before, tape.known)
        other = _read_results(other_tape, before, output, state)
        if other.schedule is not reading.schedule or other_tape.numbers != tape.numbers:
            raise depends
        for ours, theirs in zip(reading.weights(tape), other.weights(other_tape), strict=True):
            if ours is not theirs and not torch.equal(ours, theirs):
                raise depends


def noted_step(
    kind: type[Kind], cell: nn.Module, form: Form, x_t: Tensor, state: Any, known: Container[int]
) -> tuple[Kind, Any, Any]:
    """The tape of one step, its output and its new state."""
    # With a view for each, two states that are the same zeros can be told apart.
    state = mapped(lambda tensor: tensor.view_as(tensor), state)
    tape = kind([x_t, *tensors(state)], known)
    output, new = form.split(call_cell(tape, cell, *form.arguments(cell, x_t, state)))
    return tape, output, new


def _read_step(
    surroundings: Surroundings, tape: Tape, before: Any, output: Any, state: Any
) -> Reading:
    if obstacle := surroundings.obstacle():
        raise Obstacle(obstacle)
    reading = _read_results(tape, before, output, state)
    if surroundings.changed_by(tape):
        file, line = tape.lines[0]
        raise Obstacle(
            f"changes an attribute or a global variable at each step, near {file}:{line}"
        )
    return reading


def _read_results(tape: Tape, before: Any, output: Any, state: Any) -> Reading:
    check_results(tape, before, output, state)
    return read(tape, len(leaves(state)), leaves((output, state)))


def check_results(tape: Tape, before: Any, output: Any, state: Any) -> None:
    old, new, batch = leaves(before), leaves(state), tape.shapes[0][0]
    for tensor in [*old, *new, *leaves(output)]:
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise Obstacle(
                "has a state or an output that is not a tensor of floating-point numbers"
            )
        if tensor.dim() == 0 or tensor.shape[0] != batch or tensor.numel() == 0:
            raise Obstacle("has a state without a row for each example")
    if outline(before) != outline(state) or [s.shape for s in old] != [s.shape for s in new]:
        raise Obstacle("changes the shape of its state")


def _is_alike_at_every_step(name: str, by_step: Sequence[dict[str, Tensor]]) -> bool:
    shape = by_step[0][name].shape[1:]
    return all(name in values and values[name].shape[1:] == shape for values in by_step)
