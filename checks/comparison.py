"""One layer under one engine, against torch.nn in float64 and against finite differences."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from traceback import extract_tb
from typing import Any

import torch
from torch import nn

from handgrad.checks import feed_forward, finite_differences, recurrent, textbook
from handgrad.checks.first_difference import Difference, first_difference
from handgrad.checks.options import Options
from handgrad.checks.subject import Subject, Trial, errors
from handgrad.errors import UserError, unknown
from handgrad.models.importing import import_class
from handgrad.models.recurrent import engines
from handgrad.models.recurrent.module import RecurrentModule

LAYER_NAMES = (*recurrent.CLASSES, *feed_forward.LAYERS)
NAMES = (*LAYER_NAMES, *textbook.PAGES)
KINDS = ("output", "final state", "input grad", "state grad", "parameter grad")
NO_SUCH_KERNEL = ("compiled", "cuda", "float64")
LARGE = 30
TOLERANCES = {"float64": 1e-10, "float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2}


@dataclass
class Comparison:
    name: str
    engine: str | None  # None for a class that is not built on handgrad's driver
    reference: str | None  # "torch.nn", or "autograd" for a cell that torch.nn lacks
    errors: dict[str, float]  # the largest against the reference, for each of KINDS
    finite_difference_errors: dict[str, float]
    tolerance: float
    seconds: float  # forward and backward
    reference_seconds: float | None
    first_difference: Difference | None
    not_compared: str | None  # why torch.nn is not the reference

    @property
    def ok(self) -> bool | None:
        """Whether it equals torch.nn. None if its gradients are right, and that is all we know."""
        if self.first_difference is not None:
            return False
        return None if self.not_compared else True

    @property
    def verdict(self) -> str:
        if self.first_difference is not None:
            return f"first differs in {self.first_difference}"
        if self.not_compared:
            return "gradients right; not compared with torch.nn"
        return "equal to torch.nn"


def default_names(options: Options) -> Sequence[str]:
    """Every built-in layer, and the textbook pages too if the options suit them."""
    is_half_precision = options.dtype in ("float16", "bfloat16")
    if textbook.flags_lacked(options) or options.against != "auto" or is_half_precision:
        return LAYER_NAMES
    return NAMES


def find(name: str) -> type[nn.Module] | None:
    """The class with this name or import path. None for a feed-forward layer."""
    if name in textbook.PAGES:
        return textbook.PAGES[name]
    if name in NAMES:
        return recurrent.CLASSES.get(name)
    if "." not in name and ":" not in name:
        raise unknown("layer", name, NAMES)
    return import_class(name)


def engines_of(name: str, asked: list[str] | None, options: Options) -> Sequence[str | None]:
    """The engines asked for, or else each that can run this layer's hand-written equations."""
    kind = find(name)
    if kind is None:
        return asked or ["autograd", "manual"]
    if not issubclass(kind, RecurrentModule):
        return [None]
    if not hasattr(kind, "equations"):
        raise UserError(f"{name} must set `equations = Equations(...)`")
    device = find_device(options.device)
    usable = engines.available(kind.equations, device)
    return asked or [e for e in usable if (e, device.type, options.dtype) != NO_SUCH_KERNEL]


def find_device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(f"PyTorch has no device {name!r} here: use --device cpu") from None
    return torch.device(name)


def compare(name: str, engine: str | None, options: Options) -> Comparison:
    kind = find(name)
    try:
        with _fair_conditions(options):
            if kind is None:
                subject = feed_forward.subject(name, engine or "auto", options)
            elif page := textbook.page_like(kind):
                subject = textbook.subject(kind, page, options)
            else:
                subject = recurrent.subject(kind, engine, options)
            return _measure(name, engine, subject, options)
    except Exception as error:
        if name in LAYER_NAMES or isinstance(error, UserError):
            raise
        source = inspect.getsourcefile(kind or object)
        lines = [
            f" at line {f.lineno}" for f in extract_tb(error.__traceback__) if f.filename == source
        ]
        expectation = "must be made and called as torch.nn's recurrent layers or cells are, but it "
        if kind is not None and textbook.page_like(kind):
            expectation = ""
        raise UserError(
            f"{name} {expectation}"
            f"raised {type(error).__name__}{''.join(lines[-1:])}: {' '.join(str(error).split())}"
        ) from error


def _measure(name: str, engine: str | None, subject: Subject, options: Options) -> Comparison:
    device, dtype = find_device(options.device), getattr(torch, options.dtype)
    subject.move(device, torch.float64)  # before rounding, which makes ties and so kinks
    slopes = {}
    if (engine, device.type, "float64") != NO_SUCH_KERNEL:
        slopes = finite_differences.slope_errors(Trial(subject, subject.module, torch.float64))
    subject.move(device, dtype)  # both sides start from these rounded numbers
    label, reference = _reference(subject, engine)
    ours = Trial(subject, subject.module, dtype)
    tolerance = TOLERANCES[options.dtype]
    found: dict[str, float] = {}
    difference, reference_seconds = None, None
    if reference is not None:
        right, peer = Trial(subject, reference, torch.float64), Trial(subject, reference, dtype)
        found = _errors(ours, right)
        if dtype == torch.float32:  # long or wide jobs leave torch.nn less exact too
            tolerance = max(tolerance, 4 * max(_errors(peer, right).values()))
        if dtype.itemsize >= 4 or device.type != "cpu":  # on some CPUs it has no half precision
            reference_seconds = _seconds(peer)
        if max(found.values()) > tolerance:
            difference = first_difference(subject, ours, right, tolerance)
        elif dtype == torch.float64:  # a clamp, for one, shows only on large values
            large = subject.scaled(LARGE)
            trials = Trial(large, large.module, dtype), Trial(large, reference, dtype)
            found_large = _errors(*trials)
            if max(found_large.values()) > tolerance:
                found, difference = found_large, first_difference(large, *trials, tolerance)
    worst = max(slopes, key=slopes.__getitem__, default="")
    if difference is None and slopes.get(worst, 0) > finite_differences.TOLERANCE:
        difference = Difference(f"{worst}, against finite differences", None, slopes[worst])
    return Comparison(
        name=name,
        engine=engine,
        reference=label,
        errors=_by_kind(found),
        finite_difference_errors=_by_kind(slopes),
        tolerance=tolerance,
        seconds=_seconds(ours),
        reference_seconds=reference_seconds,
        first_difference=difference,
        not_compared=subject.no_twin,
    )


@contextmanager
def _fair_conditions(options: Options) -> Iterator[None]:
    """A seed of its own, and no TF32, which cuDNN uses by default and matrix products do not."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        torch.default_generator.manual_seed(options.seed)
        yield


def _reference(subject: Subject, engine: str | None) -> tuple[str | None, nn.Module | None]:
    if subject.twin is not None:
        return "torch.nn", subject.twin
    if engine in (None, "autograd"):
        return None, None
    same_step: Any = deepcopy(subject.module)
    same_step.engine = "autograd"
    return "autograd", same_step


def _errors(ours: Trial, right: Trial) -> dict[str, float]:
    found = ours.results()
    return {
        name: errors(found[name], value).max().item() if name in found else torch.inf
        for name, value in right.results().items()
    }


def _by_kind(by_tensor: dict[str, float]) -> dict[str, float]:
    starts = (("output",), ("final ",), ("dL/d(input)", "dL/d(target)"), ("dL/d(initial ",), ("",))
    largest: dict[str, float] = {}
    for name, error in by_tensor.items():
        kind = next(
            kind for kind, start in zip(KINDS, starts, strict=True) if name.startswith(start)
        )
        largest[kind] = max(error, largest.get(kind, 0.0))
    return largest


def _seconds(trial: Trial) -> float:
    times = []
    for _ in range(5):
        started = perf_counter()
        trial.results()["output"].sum().item()  # waits for a GPU
        times.append(perf_counter() - started)
    return median(times)
