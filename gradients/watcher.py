"""Watches one optimizer's gradients, in any training loop."""

import re
from collections.abc import Callable, Mapping
from math import log10, sqrt
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from handgrad.errors import UserError, require_positive
from handgrad.gradients import through_time
from handgrad.gradients.board import Board, Snapshot, probe_scalars
from handgrad.gradients.capture import Capture
from handgrad.gradients.diagnosis import Finding, depth_ratio, diagnose
from handgrad.gradients.excerpts import excerpt_of
from handgrad.gradients.gates import gate_scalars
from handgrad.gradients.history import History, Probe
from handgrad.gradients.layers import merged
from handgrad.gradients.statistics import norms
from handgrad.gradients.window import Cadence, Measured, Window
from handgrad.storage.files import HISTORY

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

PICTURE_SECONDS = 120  # between pictures, in a long run


def name_filter(pattern: str | None, model: nn.Module) -> Callable[[str], Any]:
    try:
        search = re.compile(pattern or "").search
    except re.error as error:
        raise UserError(f"the filter {pattern!r} is not a regular expression: {error}") from None
    names = [name for name, _ in model.named_parameters()]
    if names and not any(map(search, names)):
        raise UserError(f"the filter {pattern!r} matches no parameter's name, such as {names[0]}")
    return search


class GradientWatcher:
    """Call `observe` after each backward pass, before any clipping, and `close` at the end.

    Norms are measured at every step and written about `points` times in `total_steps`. About
    `probes` steps get a close look. `include`, a regular expression, limits which parameters and
    layers get tags of their own; totals and findings still cover all. Nothing in training changes.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        writer: "SummaryWriter | None" = None,
        *,
        total_steps: int | None = None,
        points: int = 250,
        probes: int = 20,
        include: str | None = None,
        scaler: Any = None,
        first_step: int = 0,
        label: str = "",  # added to the totals' tags, to tell optimizers apart
        also_log: Callable[[Mapping[str, float], int], None] | None = None,
        gather: Callable[[Any], list[Any]] = lambda mine: [mine],  # from each process, under DDP
    ) -> None:
        require_positive(points=points, probes=probes)
        self.model, self.optimizer, self.scaler, self.step = model, optimizer, scaler, first_step
        self._included, self._label, self._also_log = name_filter(include, model), label, also_log
        self._names: dict[Tensor, str] = {
            parameter: name for name, parameter in model.named_parameters()
        }
        self._points = Cadence(points, total_steps, full=5000)
        self._probes = Cadence(probes, total_steps, full=2000)
        self._groups = 0
        self._parameters: list[Tensor] = []
        self._window = Window(skips_overflows=scaler is not None)
        self._board = Board(writer) if writer else None
        folder = Path(writer.get_logdir()) if writer else None
        path = folder / HISTORY.format(label) if folder and folder.is_dir() else None
        self.history = History.resumed(path, first_step) if path else History()
        self._gather = gather
        self._versions: list[tuple[Tensor, int]] = []  # of the gradients, to notice clipping
        self._weights_before: dict[Tensor, Tensor] = {}
        self._last_snapshot: tuple[Snapshot, int] | None = None
        self._drawn, self._unfinished = monotonic(), False
        self._capture: Capture | None = None
        self._hook = optimizer.register_step_post_hook(self._after_step)
        self._prepare()

    @property
    def findings(self) -> list[Finding]:
        return diagnose(self.history)

    @torch.no_grad()
    def observe(self, loss: Tensor | None = None, may_be_last: bool = False) -> None:
        """With `may_be_last`, this step gets histograms if no other follows it."""
        if self._unfinished and isinstance(self.optimizer, LBFGS):
            return  # a trial point within the same step
        self._finish_step()  # a loss scaler may have skipped the optimizer, and its hook
        gradients = {p: gradient for p in self._stepped() if (gradient := p.grad) is not None}
        if not gradients:
            self.step += 1
            return
        self._versions = [(gradient, gradient._version) for gradient in gradients.values()]
        if self._still_scaled():
            scale, self._versions = self.scaler.get_scale(), []
            gradients = {p: gradient / scale for p, gradient in gradients.items()}
        sizes = norms(list(gradients.values()))
        names = tuple(self._names[p] for p in gradients)
        self._window.add(Measured(self.step, names, sizes, None if loss is None else loss.detach()))
        self._unfinished = True
        if (self._capture or may_be_last) and (self.scaler is None or sizes.isfinite().all()):
            shown = {
                self._names[p]: (p, g)
                for p, g in gradients.items()
                if self._included(self._names[p])
            }
            self._last_snapshot = None
            if self._capture:
                self._probe(self._capture, gradients, sizes, shown)
            elif self._board:
                self._last_snapshot = (
                    {n: (p.clone(), g.clone()) for n, (p, g) in shown.items()},
                    self.step,
                )

    def close(self) -> list[Finding]:
        """Write what is left, draw the pictures, and return the findings."""
        self._finish_step()
        self._hook.remove()
        if self._capture:
            self._capture.remove()
        self._write_point(self.step - 1)
        findings = self.findings
        if self._board and self.history.points:
            if self._last_snapshot:
                self._board.snapshot(*self._last_snapshot)
            self._board.pictures(self.history, self.step - 1)
            self._board.findings(map(str, findings), self.step - 1)
            self._board.writer.flush()
        self._capture = self._last_snapshot = self._board = None
        return findings

    def _stepped(self) -> list[Tensor]:
        """The optimizer's parameters, in the model's order. Fine-tuning may add groups."""
        groups = self.optimizer.param_groups
        if len(groups) != self._groups:
            own = {p for group in groups for p in group["params"]}
            self._groups, self._parameters = len(groups), [p for p in self._names if p in own]
        return self._parameters

    def _still_scaled(self) -> bool:
        """A fused optimizer unscales inside its step, so its gradients are still scaled."""
        if self.scaler is None or not self.scaler.is_enabled():
            return False
        return self.scaler._per_optimizer_states[id(self.optimizer)]["stage"].name == "READY"

    def _prepare(self) -> None:
        if self._capture is None and self._probes.due(self.step):
            self._capture = Capture(self.model, set(self._stepped()))

    @torch.no_grad()
    def _after_step(self, *_: Any) -> None:
        if not self._unfinished:
            return
        if any(gradient._version != version for gradient, version in self._versions):
            self._window.add_clipped(norms([gradient for gradient, _ in self._versions]))
        if before := self._weights_before:
            ratios = norms([p - old for p, old in before.items()]) / norms(list(before.values()))
            tagged = zip(before, ratios.tolist(), strict=True)
            self._log(
                {f"update_ratio/{self._names[p]}": r for p, r in tagged if r < float("inf")},
                self.step,
            )
        self._finish_step()

    def _finish_step(self) -> None:
        if self._unfinished:
            probed = bool(self._weights_before)
            self._unfinished, self._versions, self._weights_before = False, [], {}
            if self._points.due(self.step):
                self._write_point(self.step)
            if self._board and not self._label and probed:
                self._board.layout()
            self.step += 1
            self._prepare()

    def _write_point(self, step: int) -> None:
        scalars: dict[str, float] = {}
        if closed := self._window.close(step):
            point, peaks, clipped_share = closed
            self.history.add(point)
            scalars = {
                f"grad_norm/{name}": peak for name, peak in peaks.items() if self._included(name)
            }
            scalars[f"grad_norm/total{self._label}"] = point.peak
            if self._window.clipping:
                scalars[f"grad_norm/total{self._label}_clipped"] = point.clipped_peak
                scalars[f"clipping/share{self._label}"] = clipped_share
            self._points.advance(step)
        if self.scaler is not None:
            scalars[f"grad_overflow/skipped_steps{self._label}"] = self._window.skipped
        self._log(scalars, step)

    def _probe(
        self, capture: Capture, gradients: dict[Tensor, Tensor], sizes: Tensor, shown: Snapshot
    ) -> None:
        capture.remove()
        self._capture = None
        self._probes.advance(self.step)
        self._weights_before = {p: p.detach().clone() for p, _ in shown.values()}
        scale = 1.0 if self.scaler is None else self.scaler.get_scale()
        excerpts = [e for call in capture.recurrent if (e := excerpt_of(call))]
        shares = self._gather((capture.views, [e.tensors for e in excerpts]))
        scale *= len(shares)  # each process's loss is a mean over its own share of the batch
        layers = merged([views for views, _ in shares], scale)
        if all(len(tensors) == len(excerpts) for _, tensors in shares):
            for place, excerpt in enumerate(excerpts):
                excerpt.join([tensors[place] for _, tensors in shares])
        gpus = {p.device for p in gradients if p.is_cuda}
        with torch.enable_grad(), torch.random.fork_rng(list(gpus)):
            measured = [m for excerpt in excerpts for m in through_time.measure(excerpt, scale)]
        spread = {
            self._names[p]: size / sqrt(p.numel())
            for p, size in zip(gradients, sizes.tolist(), strict=True)
            if p.dim() > 1 and p.numel()
        }
        group = self.optimizer.param_groups[0]
        lr = float(group.get("initial_lr", group.get("lr", 0)))
        probe = Probe(self.step, lr, spread, layers, [record for record, _ in measured])
        self.history.add(probe)

        scalars = probe_scalars(probe) | gate_scalars(self.model, gradients)
        scalars = {
            tag: value for tag, value in scalars.items() if self._included(tag.split("/")[1])
        }
        if ratio := depth_ratio(probe):
            scalars[f"through_depth/log10_ratio{self._label}"] = log10(ratio)
        self._log(scalars, self.step)
        if self._board:
            self._board.snapshot(shown, self.step)
            for record, gates in measured:
                for gate, values in gates.items() if self._included(record.name) else ():
                    self._board.histogram(f"gates/{record.name}/{gate}", values, self.step)
            if monotonic() - self._drawn > PICTURE_SECONDS:
                self._board.pictures(self.history, self.step)
                self._drawn = monotonic()

    def _log(self, scalars: Mapping[str, float], step: int) -> None:
        if scalars and self._board:
            self._board.scalars(scalars, step)
        if scalars and self._also_log:
            self._also_log(scalars, step)
