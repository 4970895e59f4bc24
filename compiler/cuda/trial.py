"""Tries forms on a GPU, in a process of its own.

A kernel that faults spoils the GPU for the rest of its process, and one that hangs never returns.
So no form runs in the user's process until it has given the right numbers here.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from handgrad.compiler.cuda.passes import Form
from handgrad.compiler.cuda.plain import Loop
from handgrad.compiler.request import Arrays, Request
from handgrad.compiler.steps import Steps, equal_steps

START_LIMIT, TIME_LIMIT = 300, 120  # seconds: to start, and to compile and try one form
REPORT = "findings.jsonl"
MOST_SEQUENCES, CHECKED_STEPS, TIMED_STEPS = 256, 7, 64
# A form may err this many times as much as the plain loop does at the same precision.
ALLOWANCE, LEAST_TOLERANCE = 10, 2e-5


class NoTrial(Exception):
    """The forms could not be tried, through no fault of theirs."""


class Finding(NamedTuple):
    seconds: float | None  # for both passes, if they were right
    fault: str | None = None


class _Job(NamedTuple):
    request: Request
    arrays: Arrays
    device: torch.device
    forms: Sequence[type[Form]]


def try_forms(forms: Sequence[type[Form]], request: Request, arrays: Arrays) -> dict[str, Finding]:
    """Each form's finding, on the weights and the first rows of a real call."""
    most_rows = MOST_SEQUENCES * TIMED_STEPS
    sample = arrays._replace(
        inputs=[x[:most_rows] for x in arrays.inputs],
        states=[state[:MOST_SEQUENCES] for state in arrays.states],
    )
    sample = Arrays(*([x.detach().to("cpu", copy=True) for x in group] for group in sample))
    request = request._replace(steps=equal_steps(1, 1), is_traced=False)
    findings: dict[str, Finding] = {}
    while waiting := [form for form in forms if form.name not in findings]:
        findings |= _in_child(_Job(request, sample, arrays.states[0].device, waiting))
    return findings


def _in_child(job: _Job) -> dict[str, Finding]:
    """The findings up to that of a form that ends the process, if one does."""
    with TemporaryDirectory() as folder:
        torch.save(tuple(job), Path(folder, "job.pt"))
        report, log = Path(folder, REPORT), Path(folder, "log.txt")
        command = [sys.executable, "-P", "-m", __name__, folder]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with log.open("wb") as output:
            child = subprocess.Popen(command, env=env, stdout=output, stderr=output)
        try:
            _wait(child, report)
            last_words = log.read_text(errors="replace").strip().splitlines()[-1:]
            fault = ": ".join([f"it crashed with status {child.returncode}", *last_words])
        except subprocess.TimeoutExpired as expired:
            fault = f"it did not finish in {expired.timeout} s"
        finally:
            child.kill()
            child.wait()
        if not report.exists() or "out of memory" in fault:
            raise NoTrial(f"a second process could not use the GPU: {fault}")
        found = [Finding(*json.loads(line)) for line in report.read_text().splitlines()]
    names = [form.name for form in job.forms]
    return dict(zip(names, [*found, Finding(None, fault)], strict=False))


def _wait(child: "subprocess.Popen[bytes]", report: Path) -> None:
    """The clock starts again with each line of the report."""
    size, since = -1, perf_counter()
    while child.poll() is None:
        if report.exists() and report.stat().st_size > size:
            size, since = report.stat().st_size, perf_counter()
        limit = START_LIMIT if size < 0 else TIME_LIMIT
        if perf_counter() - since > limit:
            raise subprocess.TimeoutExpired(child.args, limit)
        sleep(0.05)


@torch.no_grad()
def _main(folder: Path) -> None:
    request, arrays, device, forms = torch.load(folder / "job.pt", weights_only=False)
    batch = len(arrays.states[0])
    # The sequences end at different steps, if there are several.
    uneven = request._replace(
        steps=Steps(np.linspace(batch, (batch + 1) // 2, CHECKED_STEPS).astype(int))
    )
    even = request._replace(steps=equal_steps(TIMED_STEPS, batch))
    short = request._replace(steps=equal_steps(CHECKED_STEPS, batch))
    checks = []
    for case in (uneven, short, short):  # the second call may capture a graph
        exact = _both_passes(
            Loop(), case._replace(dtype=torch.float64), _on(arrays, case, "cpu", torch.float64)
        )
        usual = _error(_both_passes(Loop(), case, _on(arrays, case, device)), exact)
        checks.append((case, exact, max(LEAST_TOLERANCE, ALLOWANCE * usual)))
    (folder / REPORT).touch()
    for kind in forms:
        form = kind()
        finding = None
        for case, exact, tolerance in checks:
            error = _error(_both_passes(form, case, _on(arrays, case, device)), exact)
            if error > tolerance:
                finding = Finding(None, f"its numbers are wrong, by {error:.1e} of their size")
        finding = finding or Finding(_seconds(form, even, _on(arrays, even, device)))
        with (folder / REPORT).open("a") as report:
            print(json.dumps(finding), file=report)


def _on(
    arrays: Arrays, request: Request, device: torch.device | str, dtype: torch.dtype = torch.float32
) -> Arrays:
    """With as many rows as the request has, taken from the sample over and over."""
    inputs = [x[torch.arange(request.steps.rows) % len(x)] for x in arrays.inputs]
    return Arrays(
        *([x.to(device, dtype) for x in group] for group in arrays._replace(inputs=inputs))
    )


def _both_passes(form: Form, request: Request, arrays: Arrays) -> list[Tensor]:
    outputs, final, kept, _ = form.forward(request, arrays, True)
    d = [
        torch.arange(y.numel(), device=y.device).double().sin().to(y).view(y.shape)
        for y in (*outputs, *final)
    ]
    wanted, count = request.schedule.everything, len(outputs)
    gradients, _ = form.backward(request, arrays, kept, d[:count], d[count:], wanted)
    inferred = form.forward(request, arrays, False).outputs
    return [*outputs, *final, *inferred, *(d for d in gradients.flat() if d is not None)]


def _error(found: list[Tensor], exact: list[Tensor]) -> float:
    """The largest error of any tensor, over its size, where the truth is finite."""
    errors = [0.0]
    for ours, right in zip(found, exact, strict=True):
        counts = right.abs() < torch.finfo(torch.float32).max
        difference = (ours.cpu().double() - right)[counts].norm().nan_to_num(torch.inf)
        errors.append(float(difference / right[counts].norm().clamp(min=1e-30)))
    return max(errors)


def _seconds(form: Form, request: Request, arrays: Arrays) -> float:
    times = []
    for _ in range(6):
        started = perf_counter()
        outputs, final, kept, _ = form.forward(request, arrays, True)
        gradients, _ = form.backward(
            request, arrays, kept, outputs, final, request.schedule.everything
        )
        gradients.states[0].cpu()  # waits for the GPU
        times.append(perf_counter() - started)
    return min(times)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
