"""The recurrent layers beside torch.nn's, and beside a plain loop over torch.nn's cells."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from handgrad.benchmarks.measure import Work, interleaved, peak_bytes
from handgrad.models import RecurrentLayer
from handgrad.models.recurrent.conversion import CELLS


class Shape(NamedTuple):
    steps: int
    batch: int
    inputs: int
    hidden: int


# The shapes to time, in bands by their hidden units. Together they cover lengths from 20 to 1,000,
# batches from 1 to 128, and sizes that are and are not multiples of 8.
BANDS = {
    "up to 64": [
        (20, 16, 12, 32),
        (35, 128, 28, 64),
        (60, 1, 30, 30),
        (100, 32, 8, 45),
        (250, 4, 3, 24),
        (400, 64, 2, 57),
        (784, 16, 1, 64),
        (1000, 1, 10, 48),
    ],
    "65 to 160": [
        (20, 32, 100, 100),
        (28, 128, 28, 128),
        (64, 1, 65, 65),
        (100, 16, 50, 150),
        (150, 64, 32, 96),
        (300, 4, 160, 160),
        (600, 32, 2, 90),
        (1000, 1, 40, 128),
    ],
    "161 to 1,024": [
        (20, 1, 1024, 1024),
        (20, 128, 256, 768),
        (35, 20, 650, 650),
        (50, 16, 300, 1000),
        (64, 32, 48, 256),
        (100, 4, 512, 512),
        (200, 64, 100, 170),
        (1000, 1, 64, 330),
    ],
}
# The loss reads every step or only the last. Inference has no loss and no backward pass.
MODES = ("every step", "last step", "inference")


@dataclass
class Timing:
    cell: str
    band: str
    shape: Shape
    mode: str
    engine: str
    seconds: float
    torch_seconds: float
    loop_seconds: float
    gflops: float  # of the matrix products alone
    peak_bytes: int
    torch_peak_bytes: int

    @property
    def speedup(self) -> float:
        return self.torch_seconds / self.seconds


@dataclass
class Settings:
    device: torch.device
    dtype: torch.dtype
    engine: str
    seconds: float  # how long to spend on each comparison


def time_shape(
    name: str, kind: Any, band: str, shape: Shape, settings: Settings
) -> Iterator[Timing]:
    """Time one layer on one shape, in each mode.

    A layer that has no twin in torch.nn is timed beside torch.nn's LSTM.
    """
    where: dict[str, Any] = {"device": settings.device, "dtype": settings.dtype}
    torch.manual_seed(0)
    ours: RecurrentLayer = kind(shape.inputs, shape.hidden, engine=settings.engine, **where)
    twin = kind.twin or nn.LSTM
    theirs = twin(shape.inputs, shape.hidden, **where)
    cell = _torch_cell(twin)(shape.inputs, shape.hidden, **where)
    if kind.twin:
        theirs.load_state_dict(ours.state_dict())
    x = torch.randn(shape.steps, shape.batch, shape.inputs, **where, requires_grad=True)
    d_output = torch.randn(shape.steps, shape.batch, shape.hidden, **where)
    W_ih, W_hh, *_ = ours.all_weights[0]
    forward_flops = 2 * shape.steps * shape.batch * (W_ih.numel() + W_hh.numel())

    for mode in MODES:
        pair = {
            "ours": _work(ours, lambda: ours(x)[0], x, d_output, mode),
            "torch": _work(theirs, lambda: theirs(x)[0], x, d_output, mode),
        }
        # TF32 is off for equal precision. By default cuDNN's RNNs use it, and products do not.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            times = interleaved(pair, settings.device, settings.seconds)
            peaks = [peak_bytes(work, settings.device) for work in pair.values()]
        loop = {"loop": _work(cell, lambda: _cell_loop(cell, x), x, d_output, mode)}
        times |= interleaved(loop, settings.device, 0)
        # The backward pass has two products for each one of the forward pass.
        flops = forward_flops if mode == "inference" else 3 * forward_flops
        gflops = flops / times["ours"] / 1e9
        yield Timing(
            name,
            band,
            shape,
            mode,
            ours.engine_used or "",
            times["ours"],
            times["torch"],
            times["loop"],
            gflops,
            *peaks,
        )


def _torch_cell(twin: type[nn.Module]) -> Any:
    """The torch.nn cell that computes one step of the torch.nn layer `twin`."""
    pairs: Any = CELLS.items()
    return next(cell.twin for layer, cell in pairs if layer.twin is twin)


def _work(
    module: nn.Module, forward: Callable[[], Tensor], x: Tensor, d_output: Tensor, mode: str
) -> Work:
    """A forward pass and, in training, a backward pass to the input and every parameter."""
    variables = [x, *module.parameters()]
    if mode == "inference":
        return torch.no_grad()(forward)
    if mode == "last step":
        return lambda: torch.autograd.grad(forward()[-1], variables, d_output[-1])
    return lambda: torch.autograd.grad(forward(), variables, d_output)


def _cell_loop(cell: nn.Module, x: Tensor) -> Tensor:
    state, outputs = None, []
    for x_t in x:
        state = cell(x_t, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(outputs)


def summary(timings: list[Timing]) -> list[dict[str, Any]]:
    """For each cell and band: geometric means over the shapes, and the worst single shape."""
    rows = []
    for cell, band in dict.fromkeys((timing.cell, timing.band) for timing in timings):
        own = [timing for timing in timings if (timing.cell, timing.band) == (cell, band)]
        training = [timing for timing in own if timing.mode != "inference"]
        inference = [timing for timing in own if timing.mode == "inference"]
        row: dict[str, Any] = {"cell": cell, "band": band}
        for mode in MODES:
            row[mode] = geometric_mean(t.speedup for t in own if t.mode == mode)
        row["slowest"] = min(t.speedup for t in training)
        row["cell loop"] = geometric_mean(t.loop_seconds / t.seconds for t in training)
        row["memory"] = max(t.peak_bytes / t.torch_peak_bytes for t in training)
        row["inference memory"] = max(t.peak_bytes / t.torch_peak_bytes for t in inference)
        rows.append(row)
    return rows
