"""`Recurrent(cell)` beside the same cell's Python loop, the built-in LSTM, and JAX's scan."""

from dataclasses import dataclass
from importlib.util import find_spec
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn

from handgrad.benchmarks.cells import Settings, Shape
from handgrad.benchmarks.measure import Work, interleaved
from handgrad.models import LSTM, Recurrent
from handgrad.models.cell_model import construct
from handgrad.models.cells import LayerNormLSTMCell
from handgrad.models.recurrent.plain.forms import find_form

BANDS = {
    "up to 64": [(30, 24, 10, 40), (120, 2, 6, 28), (150, 48, 20, 64), (500, 12, 4, 52)],
    "65 to 160": [(25, 96, 40, 112), (110, 1, 30, 92), (140, 24, 70, 144), (400, 8, 12, 72)],
    "161 to 1,024": [(24, 64, 200, 600), (40, 6, 380, 380), (100, 40, 90, 208), (200, 1, 50, 800)],
}
LEAST_STEPS = 100  # from which a plain LSTM should be about as fast as the built-in one


class PlainLSTMCell(nn.Module):
    """An LSTM as people write it."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.W = nn.Linear(input_size, 4 * hidden_size)
        self.U = nn.Linear(hidden_size, 4 * hidden_size)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h, c = state
        i, f, g, o = (self.W(x) + self.U(h)).chunk(4, dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class _Loop(nn.Module):
    """The loop that people write."""

    def __init__(self, cell: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.cell, self.form = cell, find_form(cell, x[0], None, None)

    def forward(self, x: Tensor) -> tuple[Tensor, Any]:
        cell, form = self.cell, self.form
        state, outputs = form.start(cell, x[0]), []
        for x_t in x:
            output, state = form.split(cell(*form.arguments(cell, x_t, state)))
            outputs.append(output)
        return torch.stack(outputs), state


@dataclass
class Timing:
    cell: str
    band: str
    shape: Shape
    engine: str
    first_seconds: float  # of the first call, with whatever it had to compile
    seconds: float
    loop_seconds: float
    over_built_in: float | None = None  # how many times as long the plain LSTM takes
    over_jax: float | None = None  # how many times as fast the layer-norm LSTM is


def time_shape(name: str, kind: Any, band: str, shape: Shape, settings: Settings) -> Timing:
    """Time a forward pass, and a backward pass to the input and every parameter."""
    where: dict[str, Any] = {"device": settings.device, "dtype": settings.dtype}
    torch.manual_seed(0)
    cell = construct(kind, shape.inputs, shape.hidden, {}).to(**where)
    x = torch.randn(shape.steps, shape.batch, shape.inputs, **where, requires_grad=True)
    ours, loop = Recurrent(cell, engine=settings.engine), _Loop(cell, x)
    d_output = torch.randn_like(loop(x)[0])

    def work(layer: nn.Module) -> Work:
        variables = [x, *(p for p in layer.parameters() if p.requires_grad)]
        return lambda: torch.autograd.grad(layer(x)[0], variables, d_output, allow_unused=True)

    started = perf_counter()
    work(ours)()
    first = perf_counter() - started
    times = interleaved({"ours": work(ours), "loop": work(loop)}, settings.device, settings.seconds)
    timing = Timing(name, band, shape, ours.engine_used or "", first, times["ours"], times["loop"])
    if kind is PlainLSTMCell:
        pair = {"plain": work(ours), "built in": work(LSTM(shape.inputs, shape.hidden, **where))}
        times = interleaved(pair, settings.device, settings.seconds)
        timing.over_built_in = times["plain"] / times["built in"]
    if kind is LayerNormLSTMCell and x.is_cpu and x.dtype == torch.float32 and find_spec("jax"):
        from handgrad.benchmarks.jax_scan import layer_norm_lstm

        scans = layer_norm_lstm(cell, x, d_output)
        # Each library's idle threads would slow the other down, so they take longer turns.
        turns: dict[str, list[float]] = {name: [] for name in ("ours", *scans)}
        for _ in range(3):
            for way, one in {"ours": work(ours), **scans}.items():
                turns[way].append(interleaved({way: one}, x.device, settings.seconds / 6)[way])
        own, *jaxs = map(median, turns.values())
        timing.over_jax = min(jaxs) / own
    return timing


def summary(timings: list[Timing]) -> list[dict[str, Any]]:
    """For each cell, geometric means of its speed over its loop's, band by band."""
    rows = []
    for cell in dict.fromkeys(timing.cell for timing in timings):
        own = [timing for timing in timings if timing.cell == cell]
        row: dict[str, Any] = {"cell": cell}
        for band in dict.fromkeys(timing.band for timing in own):
            row[band] = geometric_mean(t.loop_seconds / t.seconds for t in own if t.band == band)
        row["slowest"] = min(t.loop_seconds / t.seconds for t in own)
        rows.append(row)
    return rows


def remarks(timings: list[Timing]) -> list[str]:
    lines = [f"The longest first call took {max(t.first_seconds for t in timings):.1f} s."]
    ratios = [t.over_built_in for t in timings if t.over_built_in and t.shape.steps >= LEAST_STEPS]
    if ratios:
        lines.append(
            f"From {LEAST_STEPS} steps on, the plain LSTM takes {geometric_mean(ratios):.2f} times "
            f"as long as the built-in one, and at most {max(ratios):.2f}."
        )
    if ratios := [t.over_jax for t in timings if t.over_jax]:
        lines.append(
            f"The layer-norm LSTM is {geometric_mean(ratios):.1f} times as fast as JAX's scan, "
            f"and at least {min(ratios):.1f}."
        )
    return lines
