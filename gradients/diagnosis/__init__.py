"""From a run's history to findings: what is wrong, where, since when, and what to try.

A single odd step proves little, so most symptoms count only if they last. docs/gradients.md lists
the thresholds below, and how they were checked.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, product, takewhile
from math import inf, isfinite, sqrt
from statistics import fmean, median
from textwrap import wrap
from typing import Generic, NamedTuple, TypeVar

from handgrad.gradients.history import History, Layer, Probe, ThroughTime

LASTING = 0.3  # the share of a run's probes, in a row, that a symptom must show in
SHRUNK, SHRUNK_AT_START = 0.01, 0.03  # δ at the first layer over δ at the last
GROWN, GROWN_AT_START = 100, 10  # the same, or the growth back through time
GROWN_BY_LAYER = 1.15  # normalised residual layers add to δ, which is slower than multiplying it
LARGE_OUTPUT = 10  # the deviation of an untrained model's outputs
LARGE_GAIN = 2.5  # Kaiming initialisation gives 1.4
JUMP, SPIKE = 3, 300  # the loss, and the gradient norm, over their starting values
DEAD, IDENTICAL = 0.7, 0.5  # shares of a layer's units
SATURATED, SATURATED_AT_START = 0.8, 0.45  # learning itself saturates a good many values
SHORT_HORIZON = 0.5  # as a share of the sequence
STALLED, POOR, UNFINISHED = 0.75, 0.2, 0.05  # the loss over its starting value
UNUSED_INPUT, UNUSED_AT_START = 1, 4  # deviations from chance: on average, and in all

T = TypeVar("T")


@dataclass
class Finding:
    kind: str  # vanishing, exploding, non_finite, dead_units, saturated or symmetric
    where: str
    step: int  # from which it shows
    evidence: str
    remedy: str
    overrides: list[str]  # the remedy, for `handgrad train`

    def __str__(self) -> str:
        lines = [f"* {self.kind} in {self.where}, from step {self.step}", *wrap(self.evidence, 76)]
        return "\n  ".join([*lines, f"Try: {self.remedy}"])


def finding(
    kind: str, where: str, step: int, evidence: str, advice: str, *overrides: str
) -> Finding:
    return Finding(
        kind, where, step, evidence, f"{advice} ({' '.join(overrides)})", list(overrides)
    )


def smaller_steps(lr: float) -> tuple[str, ...]:
    advice = "lower the learning rate and clip the gradient"
    return advice, f"optimizer.lr={lr / 10:.2g}", "trainer.gradient_clip_val=1"


def diagnose(history: History) -> list[Finding]:
    """At most one finding for each rule, the earliest first.

    One fault brings on others, so the later findings get the first one's remedy.
    """
    rules = (
        _symmetric, _exploding_in_depth, _exploding_in_time, _saturated, _dead_units,
        _vanishing_in_depth, _vanishing_in_time, _exploding_in_training, _non_finite,
    )  # fmt: skip
    return with_one_remedy([found for rule in rules if history.probes and (found := rule(history))])


def with_one_remedy(findings: list[Finding]) -> list[Finding]:
    if not findings:
        return []
    first, *later = sorted(findings, key=lambda found: found.step)
    remedy = f"first mend the {first.kind} finding ({' '.join(first.overrides)})"
    return [first, *(replace(f, remedy=remedy, overrides=first.overrides) for f in later)]


class Episode(NamedTuple, Generic[T]):
    """Probes in a row that all show a symptom."""

    probes: list[Probe]
    shown: list[T]
    from_the_start: bool

    @property
    def step(self) -> int:
        return self.probes[0].step


def _episode(history: History, symptom: Callable[[Probe], T | None]) -> Episode[T] | None:
    """The longest, if it lasts or still holds at the end."""
    probes = history.probes
    pairs = [(probe, symptom(probe)) for probe in probes]
    runs = [list(run) for seen, run in groupby(pairs, lambda pair: pair[1] is not None) if seen]
    for run in sorted(runs, key=len, reverse=True):
        first, last = run[0][0] is probes[0], run[-1][0] is probes[-1]
        if len(run) >= max(2, LASTING * len(probes)) or (last and len(run) >= 3):
            return Episode([p for p, _ in run], [s for _, s in run if s is not None], first)
    return None


def _weighted(probe: Probe) -> list[Layer]:
    return [layer for layer in probe.layers if layer.delta is not None]


def _hidden(probe: Probe) -> list[Layer]:
    """The layers before the last one with weights: an output may saturate or repeat itself."""
    last = max((i for i, layer in enumerate(probe.layers) if layer.gain is not None), default=0)
    return probe.layers[:last]


def depth_ratio(probe: Probe) -> float | None:
    """‖δ‖ at the first layer over ‖δ‖ at the last."""
    layers = _weighted(probe)
    if len(layers) < 2 or not layers[-1].delta or not layers[0].delta:
        return None
    ratio = layers[0].delta / layers[-1].delta
    return ratio if isfinite(ratio) else None


def _loss_left(history: History, done: float = 1.0) -> float | None:
    """The loss after that share of the run over the starting one, if it is known and positive."""
    losses = [point.loss for point in history.points if point.loss is not None]
    if len(losses) < 4 or not all(0 <= loss < inf for loss in losses) or not losses[0]:
        return None
    end = max(2, round(done * len(losses)))
    return median(losses[max(0, end - max(2, len(losses) // 20)) : end]) / losses[0]


def _non_finite(history: History) -> Finding | None:
    for point in history.points:
        if point.first_non_finite:
            step, where = point.first_non_finite
            evidence = "its gradient holds NaN or infinity"
            return finding(
                "non_finite",
                where,
                step,
                evidence,
                *non_finite_remedy(
                    step, history.probes[-1].lr, bool(history.probes[0].through_time)
                ),
            )
    return None


def non_finite_remedy(step: int, lr: float, recurrent: bool) -> tuple[str, ...]:
    if step == 0:  # no update has happened, so the rate is not to blame
        override = "model.orthogonal=1" if recurrent else "model.init=kaiming"
        return "check the inputs for NaN, and start from smaller weights", override
    return smaller_steps(lr)


def _worst(shares: Iterator[tuple[float | None, str]], limit: float) -> tuple[float, str] | None:
    return max(
        ((share, name) for share, name in shares if share is not None and share >= limit),
        default=None,
    )


def _symmetric(history: History) -> Finding | None:
    found = _episode(
        history, lambda p: _worst(((x.identical, x.name) for x in _hidden(p)), IDENTICAL)
    )
    if not found or not found.from_the_start:
        return None
    share, where = found.shown[-1]
    evidence = f"{share:.0%} of its units have another's weights, so they get the same gradients"
    return finding(
        "symmetric", where, found.step, evidence, "start from random weights", "model.init=kaiming"
    )


def _dead_units(history: History) -> Finding | None:
    def symptom(probe: Probe) -> tuple[float, str] | None:
        layers: list[Layer | ThroughTime] = [*_hidden(probe), *probe.through_time]
        return _worst(((layer.dead, layer.name) for layer in layers), DEAD)

    if not (found := _episode(history, symptom)):
        return None
    (share, where), probe = found.shown[-1], found.probes[-1]
    evidence = f"{share:.0%} of its ReLUs are off for every example, and pass no gradient"
    recurrent = any(record.name == where for record in probe.through_time)
    advice, overrides = "use an activation with a slope below zero", ["model.activation=leaky_relu"]
    if recurrent:
        advice, overrides = "use tanh", ["model.nonlinearity=tanh"]
    if not found.from_the_start:
        advice += ", and lower the learning rate"
        overrides.append(f"optimizer.lr={probe.lr / 10:.2g}")
    return finding("dead_units", where, found.step, evidence, advice, *overrides)


def _saturated(history: History) -> Finding | None:
    def symptom(limit: float, probe: Probe) -> tuple[float, str] | None:
        shares = [(layer.saturated, layer.name) for layer in _hidden(probe)]
        # A gate is meant to be fully open or shut, so only plain RNNs count.
        shares += [(t.saturated.get("h"), t.name) for t in probe.through_time if not t.gated]
        return _worst(iter(shares), limit)

    found = _episode(history, partial(symptom, SATURATED_AT_START))
    if not (found and found.from_the_start) and not (
        found := _episode(history, partial(symptom, SATURATED))
    ):
        return None
    (share, where), probe = found.shown[-1], found.probes[-1]
    evidence = f"{share:.0%} of its values are where the activation is flat, and pass no gradient"
    remedy: tuple[str, ...] = ("lower the learning rate", f"optimizer.lr={probe.lr / 10:.2g}")
    if found.from_the_start:
        recurrent = any(record.name == where for record in probe.through_time)
        remedy = (
            "start from smaller weights",
            "model.orthogonal=1" if recurrent else "model.init=xavier",
        )
    return finding("saturated", where, found.step, evidence, *remedy)


def _exploding_in_depth(history: History) -> Finding | None:
    """From the start. Growth that training brings on shows in the loss."""
    probe = history.probes[0]
    ratio, layers = depth_ratio(probe) or 0, _weighted(probe)
    lasting = _episode(history, lambda p: (depth_ratio(p) or 0) > GROWN or None)
    if ratio < max(GROWN_AT_START, GROWN_BY_LAYER ** min(len(layers), 50)):
        return None
    if layers[-1].std <= LARGE_OUTPUT and not (lasting and lasting.from_the_start):
        return None
    evidence = f"δ grows {ratio:.3g} times on its way back through {len(layers)} layers"
    evidence += f", and the outputs' deviation is {layers[-1].std:.3g}"
    remedy: tuple[str, ...] = ("normalise each layer", "model.batch_norm=true")
    if median(layer.gain or 0 for layer in layers) > LARGE_GAIN:
        remedy = "start from smaller weights", "model.init=kaiming"
    elif layers[-1].std <= LARGE_OUTPUT:  # so it is normalised already
        remedy = "give the gradient a path round each layer", "model.residual=true"
    return finding("exploding", layers[0].name, probe.step, evidence, *remedy)


def _exploding_in_time(history: History) -> Finding | None:
    def symptom(limit: float, probe: Probe) -> tuple[float, str] | None:
        return _worst(((record.growth, record.name) for record in probe.through_time), limit)

    probe = history.probes[0]
    remedy = smaller_steps(probe.lr)
    if worst := symptom(GROWN_AT_START, probe):
        remedy = "start with a spectral radius of 1, and clip", "model.orthogonal=1", remedy[-1]
    elif found := _episode(history, partial(symptom, GROWN)):
        worst, probe = max(found.shown), found.probes[0]
    else:
        return None
    evidence = f"the gradient grows {worst[0]:.3g} times on its way back through time"
    return finding("exploding", worst[1], probe.step, evidence, *remedy)


def _exploding_in_training(history: History) -> Finding | None:
    """The gradient leaps, and the loss with it. Below 1, a converged loss may jump harmlessly."""
    for first, point in product(history.points[:1], history.points[1:]):
        evidence = f"the gradient norm rose from {first.peak:.2g} to {point.peak:.2g}"
        if first.loss is None or point.loss is None or first.loss <= 0:
            exploded = point.clipped_peak > SPIKE * first.clipped_peak > 0
        else:
            exploded = point.loss > max(JUMP * first.loss, 1) and point.peak > JUMP * first.peak
            evidence += f", and the loss from {first.loss:.2g} to {point.loss:.2g}"
        if exploded:
            remedy = smaller_steps(history.probes[-1].lr)
            return finding("exploding", "the whole model", point.step, evidence, *remedy)
    return None


def _vanishing_in_depth(history: History) -> Finding | None:
    """It lasts, or it holds up the start of a run that then ends poorly."""
    found = _episode(history, lambda p: (depth_ratio(p) or 1) < SHRUNK or None)
    probe, early, final = history.probes[0], _loss_left(history, 0.1) or 0, _loss_left(history) or 0
    held_up = (depth_ratio(probe) or 1) < SHRUNK_AT_START and early > STALLED and final > POOR
    if found and not held_up:
        probe = found.probes[0]
    elif not held_up:
        return None
    layers = _weighted(probe)
    evidence = f"δ shrinks to {depth_ratio(probe):.1e} of its size through {len(layers)} layers"
    if held_up:
        evidence += f", and the loss is still {early:.0%} of its start a tenth of the way in"
    remedy = smaller_steps(probe.lr)
    if probe is history.probes[0]:
        remedy = (
            "use ReLU, with weights scaled for it",
            "model.activation=relu",
            "model.init=kaiming",
            "trainer.gradient_clip_val=1",  # the rate has only met faint gradients
        )
    return finding("vanishing", layers[0].name, probe.step, evidence, *remedy)


def _vanishing_in_time(history: History) -> Finding | None:
    """A short horizon is right for a task with a short memory, so it takes signs of harm too."""

    def symptom(probe: Probe) -> ThroughTime | None:
        longest = max(probe.through_time, key=lambda record: record.horizon, default=None)
        return longest if longest and longest.horizon < SHORT_HORIZON * longest.back[-1] else None

    found, left = _episode(history, symptom), _loss_left(history) or 0
    unused = fmean([record.unused or 0 for record in found.shown]) if found else 0
    if not (found and left > UNFINISHED and unused > UNUSED_INPUT):
        # The horizon may have grown, and yet too late.
        early = list(takewhile(symptom, history.probes))
        found = Episode(early, [record for record in map(symptom, early) if record], True)
        unused = sum(record.unused or 0 for record in found.shown) / sqrt(max(len(early), 1))
        if left < POOR or unused < UNUSED_AT_START:
            return None
    record, horizon = found.shown[-1], median(record.horizon for record in found.shown)
    evidence = (
        f"the gradient keeps 1% of its size for only {horizon:.0f} of {record.back[-1]} steps back"
    )
    evidence += f", and the loss is still {left:.0%} of its starting value"
    evidence += f"; earlier inputs still predict the error ({unused:.1f} σ)"
    remedy: tuple[str, ...] = ("start the forget gates open", "model.chrono=true")
    if not record.gated:
        remedy = "use gates that start open", "model=lstm", "model.chrono=true"
    return finding("vanishing", record.name, found.step, evidence, *remedy)
