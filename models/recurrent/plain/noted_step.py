"""One real step of a plain cell, with the tape of what it did."""

from collections.abc import Container
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from handgrad.compiler.graph import Obstacle
from handgrad.compiler.reading import Reading, read
from handgrad.compiler.reading.names import NamingTape
from handgrad.compiler.reading.tape import Tape, call_cell
from handgrad.models.recurrent.plain.forms import Form
from handgrad.models.recurrent.plain.nested import leaves, mapped, outline, tensors

Kind = TypeVar("Kind", bound=Tape)


class NotedStep(Generic[Kind]):
    """`known` has the id of each tensor that the cell holds."""

    def __init__(
        self,
        kind: type[Kind],
        cell: nn.Module,
        form: Form,
        x_t: Tensor,
        before: Any,
        known: Container[int] = (),
    ) -> None:
        seen = {id(x_t)}

        def distinct(state: Tensor) -> Tensor:
            """The tape must tell a state from another that is the same zeros, and from a weight."""
            if id(state) in seen or id(state) in known:
                return state.view_as(state)
            seen.add(id(state))
            return state

        self._before = mapped(distinct, before)
        self.tape = kind([x_t, *tensors(self._before)], known)
        result = call_cell(self.tape, cell, *form.arguments(cell, x_t, self._before))
        self.output, self.state = form.split(result)
        self.results = leaves(self.output) + leaves(self.state)

    def check(self) -> None:
        """Raise an Obstacle unless the next step would be given the same kind of state."""
        shapes = self.tape.shapes[: self.tape.arguments]
        for y in self.results:
            if not (isinstance(y, Tensor) and y.is_floating_point()):
                raise Obstacle("has a state or an output that is no floating-point tensor")
        new_shapes = [y.shape for y in self.results]
        if any(shape[:1] != shapes[0][:1] or 0 in shape for shape in new_shapes):
            raise Obstacle("has a state without a row for each example")
        is_alike = outline(self._before) == outline(self.state)
        if (
            not is_alike
            or new_shapes[len(new_shapes) - self.states :] != shapes[1:]
            or not self.states
        ):
            raise Obstacle("changes the shape of its state")

    @property
    def states(self) -> int:
        """How many tensors the state had before the step."""
        return self.tape.arguments - 1

    def reading(self) -> Reading:
        self.check()
        return read(self.tape, self.states, self.results)


class Variables:
    """A step's values that have a row for each example, by the names in the cell's source."""

    def __init__(self, step: NotedStep[NamingTape]) -> None:
        tape = step.tape
        batch = tape.shapes[0][:1]
        states = [s for s in tensors(step.state) if s.shape[:1] == batch and s.is_floating_point()]
        names = tape.names(states)
        gates = tape.gates(names, states)
        self.values = {
            name: tape.tensors[place].detach().clone()  # a later step may change it in place
            for place, name in (names | gates).items()
            if tape.shapes[place][:1] == batch
        }
        self.new_states = states
        self.states = [names[tape.place(state)] for state in states]
        self.gates = list(gates.values())
