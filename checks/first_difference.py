"""Where two runs first differ: the earliest wrong value forward, or else backward."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor

from handgrad.checks.subject import Subject, Tensors, Trial, errors, gradient_name
from handgrad.models import convert, trace
from handgrad.models.recurrent.module import RecurrentModule
from handgrad.models.recurrent.tracing import Trace


class Difference(NamedTuple):
    tensor: str
    step: int | None  # counted from 0; None for a tensor that has no time axis
    error: float

    def __str__(self) -> str:
        when = "" if self.step is None else f" at time step {self.step}"
        return f"{self.tensor}{when} (error {self.error:.1e})"


class Stage(NamedTuple):
    """Tensors (time, batch, size) that are computed together, one time step after another."""

    pairs: dict[str, tuple[Tensor, Tensor]]
    backwards: bool


def first_difference(
    subject: Subject, ours: Trial, right: Trial, tolerance: float
) -> Difference | None:
    found, expected = ours.results(), right.results()
    stages: Iterable[Stage] = ()
    if subject.timed:
        stages = _stages(ours, right, found, expected)
    for stage in stages:
        wrong = []
        for name, pair in stage.pairs.items():
            by_step = errors(*pair).flatten(1).amax(1)
            if steps := (by_step > tolerance).nonzero().flatten().tolist():
                step = steps[-1] if stage.backwards else steps[0]
                wrong.append(Difference(name, step, by_step[step].item()))
        if wrong:
            first_computed = max if stage.backwards else min
            return first_computed(wrong, key=lambda difference: difference.step or 0)
    for name, value in expected.items():
        error = errors(found[name], value).max().item() if name in found else float("inf")
        if error > tolerance:
            return Difference(name, None, error)
    return None


def _stages(ours: Trial, right: Trial, found: Tensors, expected: Tensors) -> Iterator[Stage]:
    """In the order of computation. Gates and states are seen only in handgrad's own layers."""
    layers: dict[str, tuple[Trace, Trace]] = {}
    if isinstance(ours.module, RecurrentModule):
        right.module = convert(right.module, engine="autograd")
        with trace(ours.module) as our_steps, trace(right.module) as right_steps:
            ours.results()
            right.results()
        layers = {key: (our_steps[key], right_steps[key]) for key in right_steps}

    def both(label: str, a: Tensors, b: Tensors) -> dict[str, tuple[Tensor, Tensor]]:
        return {label.format(name): (a[name], b[name]) for name in a if name in b}

    for key, (a, b) in layers.items():
        yield Stage(both(f"{{}} of {key}", a.values, b.values), key.endswith("reverse"))
    yield Stage({"output": (found["output"], expected["output"])}, backwards=False)
    d_input = gradient_name("input")
    inputs = {d_input: (found[d_input], expected[d_input])}
    for key, (a, b) in reversed(layers.items()):
        alongside = inputs if len(layers) == 1 else {}
        yield Stage(
            both(f"dL/d{{}} of {key}", a.grads, b.grads) | alongside, not key.endswith("reverse")
        )
    yield Stage(inputs, backwards=True)
