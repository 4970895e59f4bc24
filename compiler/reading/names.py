"""Finds what the user's source calls each tensor of a step."""

from collections.abc import Container, Sequence
from itertools import count
from types import FrameType

from torch import Tensor

from handgrad.compiler.functions import plain_name
from handgrad.compiler.reading.tape import TORCH_FOLDER, Tape, call_cell, name_of, places_in

GATE_FUNCTIONS = ("sigmoid", "tanh", "hardsigmoid", "exp")
_SPLITS = ("chunk", "split", "unbind", "getitem", "view", "reshape")


class NamingTape(Tape):
    """It holds on to the frames of the user's functions, to read their variables afterwards."""

    def __init__(self, arguments: Sequence[Tensor], known: Container[int] = ()) -> None:
        super().__init__(arguments, known)
        self._frames: dict[FrameType, int] = {}  # with how deep each was in the stack

    def note_frame(self, frame: FrameType) -> None:
        super().note_frame(frame)
        stack: list[FrameType] = []
        caller: FrameType | None = frame
        while caller is not None and caller.f_code is not call_cell.__code__:
            stack.append(caller)
            caller = caller.f_back
        for depth, called in enumerate(reversed(stack)):
            if not called.f_code.co_filename.startswith(TORCH_FOLDER):
                self._frames[called] = depth

    def names(self, states: Sequence[Tensor]) -> dict[int, str]:
        """By place, for the new states and whatever else the step made that has a variable.

        A variable stands for the last value that it had. An outer function's names come first.
        """
        made = {place for *_, results, _ in self.notes for place in places_in(results)}
        made = made - set(range(self.arguments)) | set(map(self.place, states))
        names: dict[int, str] = {}
        for frame in sorted(self._frames, key=self._frames.__getitem__):
            for name, x in frame.f_locals.items():
                is_made = isinstance(x, Tensor) and self.has(x) and self.place(x) in made
                if is_made and self.place(x) not in names:
                    names[self.place(x)] = unused(name, names.values())
        for number, state in enumerate(states):
            usual = "hc"[number] if number < 2 else f"state{number}"
            names.setdefault(self.place(state), unused(usual, names.values()))
        return names

    def gates(self, names: dict[int, str], states: Sequence[Tensor]) -> dict[int, str]:
        """The results of sigmoid, tanh and exp. One without a variable is, say, `sigmoid(f)`."""
        state_places = set(map(self.place, states))
        pieces: dict[int, list[int]] = {}  # of each such result, and of each piece of one
        fallback: dict[int, str] = {}
        for function, arguments, _, results, _ in self.notes:
            name = plain_name(name_of(function))
            operand = arguments[0][1] if arguments and name in GATE_FUNCTIONS + _SPLITS else None
            if name in GATE_FUNCTIONS and operand not in state_places:
                pieces[results] = [results]
                label = f"{name}({names[operand]})" if operand in names else name
                fallback[results] = unused(label, [*names.values(), *fallback.values()])
            elif operand in pieces:
                pieces[operand] += places_in(results)
                pieces |= dict.fromkeys(places_in(results), pieces[operand])
        gates = {place: names[place] for place in pieces if place in names}
        for place, label in fallback.items():
            if not any(piece in names for piece in pieces[place]):
                gates[place] = label
        return gates


def unused(name: str, taken: Container[str]) -> str:
    if name not in taken:
        return name
    return next(f"{name}_{number}" for number in count(2) if f"{name}_{number}" not in taken)
