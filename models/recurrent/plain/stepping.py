"""Takes a plain cell through time: in a Python loop, or compiled from the first step that can be.

The step that is noted for the compiler is a real one. If the cell turns out not to be compilable,
the loop goes on from that step's results, so the cell is never called once too often.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from handgrad.compiler.graph import Obstacle
from handgrad.compiler.reading import Reading
from handgrad.compiler.reading.names import NamingTape
from handgrad.compiler.reading.surroundings import Surroundings
from handgrad.compiler.reading.tape import Tape
from handgrad.compiler.steps import Steps
from handgrad.errors import UserError
from handgrad.models.recurrent.engines.loop import joined, running, updated
from handgrad.models.recurrent.plain import compiled
from handgrad.models.recurrent.plain.forms import Form
from handgrad.models.recurrent.plain.nested import mapped, refilled, tensors
from handgrad.models.recurrent.plain.noted_step import NotedStep, Variables
from handgrad.models.recurrent.recording import Recording

# A first step may differ from the rest: it may make its own state, or a mask that it keeps.
TRIES = 2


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
        seen: list[Variables] = []
        for x_t in self.steps.split(self.x):
            step = NotedStep(NamingTape, self.cell, self.form, x_t, self._state_for(len(x_t)))
            self._advance(step.output, step.state, len(x_t))
            seen.append(Variables(step))
            recording.watch_states(self.t - 1, seen[-1].new_states)
        # A first step may take another branch, so the last step's names count for the states.
        last = seen[-1]
        for variables in seen:
            states = [variables.values[name] for name in variables.states]
            variables.values |= zip(last.states, states, strict=False)
        common = [name for name in last.values if _is_alike_at_every_step(name, seen)]
        recording.states = last.states
        recording.gates = [name for name in last.gates if name in common]
        recording.keep([{name: variables.values[name] for name in common} for variables in seen])

    def try_compiled(self, surroundings: Surroundings, may_fall_back: bool) -> str | None:
        """Run all further steps compiled. If that cannot be, run one step, and say why."""
        steps = self.steps.after(self.t)
        rest, before = self._rest(), self._state_for(steps.batch)
        step = NotedStep(
            Tape, self.cell, self.form, rest[: steps.batch], before, surroundings.tensors
        )
        try:
            surroundings.check_hooks()
            reading = step.reading()
            surroundings.check_unchanged(step.tape)
            if not steps.equal:
                self._check_smaller_batch(step.tape, reading, int(steps.batch_sizes[-1]))
            results = compiled.run(reading, step, rest, tensors(before), steps, may_fall_back)
        except Obstacle as obstacle:
            self._advance(step.output, step.state, steps.batch)
            return str(obstacle)
        output, state = refilled((step.output, step.state), results)
        self._advance(output, state, steps.batch, steps.count)
        return None

    def _check_smaller_batch(self, tape: Tape, reading: Reading, count: int) -> None:
        """Packed sequences end one by one, and the cell must do the same for those that go on."""
        depends = Obstacle("depends on the size of the batch, which packed input changes")
        if reading.is_tied_to_batch:
            raise depends
        before = mapped(lambda state: state[:count], self.state)
        step = NotedStep(Tape, self.cell, self.form, self._rest()[:count], before, tape.known)
        if not reading.does_the_same(tape, step.reading(), step.tape):
            raise depends


def _is_alike_at_every_step(name: str, seen: Sequence[Variables]) -> bool:
    shape = seen[-1].values[name].shape[1:]
    return all(name in step.values and step.values[name].shape[1:] == shape for step in seen)
