"""Which form runs a cell on a GPU: the fastest that has given the right numbers on that GPU.

A verdict is kept on disk, under the GPU, the libraries' versions and all that the kernels are
made from. A run also keeps its verdicts, so that its other processes and any resume use the same.
"""

import hashlib
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from handgrad.compiler.cuda.buffers import Buffers
from handgrad.compiler.cuda.passes import Form
from handgrad.compiler.cuda.plain import Replayed
from handgrad.compiler.cuda.trial import NoTrial, try_forms
from handgrad.compiler.request import Arrays, Request
from handgrad.compiler.stages import Phase, ProductStage
from handgrad.devices.cache import current_run, verdict_folders


@cache
def forms() -> list[Form]:
    if find_spec("triton") is None:
        return [Replayed()]
    from handgrad.compiler.cuda.persistent import Persistent
    from handgrad.compiler.cuda.stepwise import Stepwise

    return [Persistent(), Stepwise(), Replayed()]


_chosen: dict[tuple[Any, ...], Form | None] = {}


def chosen_form(request: Request, arrays: Arrays) -> Form | None:
    """None if no form is right."""
    key = request.schedule, request.dtype, arrays.states[0].device, current_run()
    if key not in _chosen:
        name = _verdict(request, arrays)["form"]
        _chosen[key] = next((form for form in forms() if form.name == name), None)
    return _chosen[key]


def _verdict(request: Request, arrays: Arrays) -> dict[str, Any]:
    setting = _setting(arrays.states[0].device, request.dtype)
    fitting = [form for form in forms() if _fits(form, request)]
    text = json.dumps([setting, [form.name for form in fitting], _kernel_text(request)])
    name = f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.json"
    files = [folder / name for folder in verdict_folders()]
    with _one_process_at_a_time(files[0]):
        verdict = next(filter(None, map(_stored, files)), None)
        try:
            verdict = verdict or setting | _judge(fitting, request, arrays)
        except NoTrial as reason:  # the next process may have more luck
            print(f"handgrad: the Python loop runs, as {reason}", file=sys.stderr)
            return {"form": None}
        for file in files:
            if _stored(file) is None:
                with suppress(OSError):  # without a place to write, the next process tries again
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_text(json.dumps(verdict, indent=2))
    for form, fault in verdict["left out"].items():
        print(f"handgrad: the {form} form of a cell is left out, as {fault}", file=sys.stderr)
    return verdict


def _judge(fitting: Sequence[Form], request: Request, arrays: Arrays) -> dict[str, Any]:
    print("handgrad: compiling and checking a cell's kernels on this GPU, once", file=sys.stderr)
    findings = try_forms([type(form) for form in fitting], request, arrays)
    seconds = {name: found.seconds for name, found in findings.items() if found.seconds}
    faults = {name: found.fault for name, found in findings.items() if found.fault}
    fastest = min(seconds, key=seconds.__getitem__, default=None)
    return {"form": fastest, "seconds": seconds, "left out": faults}


@contextmanager
def _one_process_at_a_time(file: Path) -> Iterator[None]:
    lock = FileLock(file.with_suffix(".lock"))
    with suppress(OSError):  # where no lock can be written, no verdict can be either
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _stored(file: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        verdict = json.loads(file.read_text())
        if isinstance(verdict, dict) and {"form", "left out"} <= verdict.keys():
            return verdict
    return None


def _fits(form: Form, request: Request) -> bool:
    schedule = request.schedule
    passes = schedule.forward, schedule.backward(schedule.everything)
    return all(form.fits(Buffers(stages, schedule.step.shapes, True)) for stages in passes)


def _setting(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    triton = sys.modules.get("triton") if len(forms()) > 1 else None
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "dtype": str(dtype),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "triton": getattr(triton, "__version__", None),
    }


def _kernel_text(request: Request) -> list[str]:
    """All that the kernels are made from. The size of the input is not among it."""
    schedule, text = request.schedule, [_own_source()]
    for stages in (schedule.forward, schedule.backward(schedule.everything)):
        text += map(str, stages.row_stages)
        text += [f"{s} {s.shape}" for s in stages.phases[Phase.LOOP] if isinstance(s, ProductStage)]
    return text


@cache
def _own_source() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
