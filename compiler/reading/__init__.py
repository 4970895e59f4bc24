"""From a cell that is any PyTorch code to a schedule, and to the arrays that it runs on."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from handgrad.compiler.cutting import cut
from handgrad.compiler.graph import Obstacle, Step
from handgrad.compiler.reading.reader import Reader
from handgrad.compiler.reading.sources import Noise, Source
from handgrad.compiler.reading.tape import Tape
from handgrad.compiler.request import Arrays
from handgrad.compiler.schedule import Schedule
from handgrad.compiler.steps import Steps

MOST_REMEMBERED = 256  # readings, and likewise schedules
MOST_ELEMENTS = 1 << 25  # in one tensor of a step; each needs a label


@dataclass(eq=False)
class Reading:
    schedule: Schedule
    inputs: list[Noise | Source]
    matrices: list[Source]
    vectors: list[Source]
    conditions: list[Callable[[Tape], bool]]
    _has_same_weights: WeakSet["Reading"] = field(default_factory=WeakSet)

    def does_the_same(self, tape: Tape, other: "Reading", other_tape: Tape) -> bool:
        """Whether the step on another batch was the same. A GPU's weights are slow to compare."""
        if other.schedule is not self.schedule or other_tape.numbers != tape.numbers:
            return False
        if other not in self._has_same_weights:
            pairs = zip(self.weights(tape), other.weights(other_tape), strict=True)
            if not all(ours is theirs or torch.equal(ours, theirs) for ours, theirs in pairs):
                return False
            self._has_same_weights.add(other)
        return True

    @property
    def is_tied_to_batch(self) -> bool:
        """Whether the cell holds a tensor with a row for each example."""
        return not all(isinstance(source, Noise) for source in self.inputs)

    def weights(self, tape: Tape) -> list[Tensor]:
        return [source(tape.tensors) for source in (*self.matrices, *self.vectors)]

    def arrays(self, tape: Tape, x: Tensor, states: Sequence[Tensor], steps: Steps) -> Arrays:
        """All in the dtype of x, and on its device."""
        inputs = [x]
        for source in self.inputs:
            if isinstance(source, Noise):
                draw = getattr(torch, source.kind)
                inputs.append(draw(steps.rows, source.width, dtype=x.dtype, device=x.device))
            else:
                inputs.append(source(tape.tensors).to(x).repeat(steps.count, 1))
        others = [_like(x, tensor) for tensor in (*self.weights(tape), *states)]
        count, first_state = len(self.matrices), len(others) - len(states)
        return Arrays(inputs, others[:count], others[count:first_state], others[first_state:])


def _like(x: Tensor, tensor: Tensor) -> Tensor:
    is_alike = tensor.dtype == x.dtype and tensor.is_cpu == x.is_cpu
    return (tensor if is_alike else tensor.to(x)).contiguous()


_readings: OrderedDict[Any, Reading | Obstacle] = OrderedDict()
_schedules: OrderedDict[str, Schedule] = OrderedDict()
_lock = Lock()


def read(tape: Tape, states: int, results: Sequence[Tensor]) -> Reading:
    """`results` are the step's outputs, and then its new states. It may raise an Obstacle."""
    places, x = tuple([tape.place(tensor) for tensor in results]), tape.tensors[0]
    key = tape.signature(), states, places, x.device, torch.is_autocast_enabled(x.device.type)
    with _lock:
        known = _readings.get(key)
        if known is None or (isinstance(known, Reading) and not _holds(known, tape)):
            try:
                known = _read(tape, states, places)
            except Obstacle as obstacle:
                known = Obstacle(str(obstacle))  # without its traceback, which holds the tape
            _remember(_readings, key, known)
    if isinstance(known, Obstacle):
        raise Obstacle(str(known))
    return known


def _holds(reading: Reading, tape: Tape) -> bool:
    return all(condition(tape) for condition in reading.conditions)


def _remember(cache: OrderedDict[Any, Any], key: Any, value: Any) -> None:
    cache[key] = value
    if len(cache) > MOST_REMEMBERED:
        cache.popitem(last=False)


@torch.inference_mode(False)
def _read(tape: Tape, states: int, results: Sequence[int]) -> Reading:
    if max(tensor.numel() for tensor in tape.tensors[: 1 + states]) > MOST_ELEMENTS:
        raise Obstacle("has too large a step")
    reader = Reader(tape, states, results)
    try:
        step = cut(reader.step)
    except Obstacle:  # as when a state is shifted by one column at each step
        reader = Reader(tape, states, results, always_gathers=True)
        step = cut(reader.step)
    sources = reader.sources
    return Reading(
        _schedule(step), sources.inputs, sources.matrices, sources.vectors, sources.conditions
    )


def _schedule(step: Step) -> Schedule:
    """Another batch size gives other notes, but the same graph."""
    text = str(step)
    if text not in _schedules:
        _remember(_schedules, text, Schedule(step))
    return _schedules[text]
