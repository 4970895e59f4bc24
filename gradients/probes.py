"""A probe is a close look at one step. This turns what the hooks captured into its record."""

import warnings
from collections.abc import Callable, Mapping
from math import sqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from handgrad.devices.random_state import random_state_kept
from handgrad.gradients import through_time
from handgrad.gradients.capture import Capture
from handgrad.gradients.excerpts import Excerpt, excerpt_of
from handgrad.gradients.history import Layer, Probe, ThroughTime
from handgrad.gradients.layers import merged
from handgrad.models.around_cells import cells_restored

Gather = Callable[[Any], list[Any]]
"""Takes this process's value, and returns a list of every process's."""


def gather_alone(mine: Any) -> list[Any]:
    """The `Gather` of a run with only one process."""
    return [mine]


class MeasuredPass(NamedTuple):
    layers: list[Layer]
    through_time: list[ThroughTime]
    gates: list[through_time.GateValues]  # one for each record in `through_time`


def measure_pass(
    capture: Capture, loss_scale: float, gather: Gather, devices: set[torch.device]
) -> MeasuredPass:
    """Measure the captured pass as if one process had run the whole batch, with no loss scale."""
    excerpts = []
    for call in capture.recurrent:
        excerpt = excerpt_of(call)
        if excerpt is not None:
            excerpts.append(excerpt)

    processes = gather((capture.layers, [excerpt.tensors for excerpt in excerpts]))
    # Each process's loss is a mean over its own part of the batch, so its δ is too large by a
    # factor of the number of processes.
    scale = loss_scale * len(processes)
    layers = merged([local_layers for local_layers, _ in processes], scale)
    if all(len(tensors) == len(excerpts) for _, tensors in processes):
        for place, excerpt in enumerate(excerpts):
            excerpt.join([tensors[place] for _, tensors in processes])

    # Running the recurrent layers again must not use up any of training's random numbers.
    measured = MeasuredPass(layers, through_time=[], gates=[])
    with torch.enable_grad(), random_state_kept(devices):
        for excerpt in excerpts:
            for record, gates in _through_time(excerpt, scale):
                measured.through_time.append(record)
                measured.gates.append(gates)
    return measured


def _through_time(
    excerpt: Excerpt, loss_scale: float
) -> list[tuple[ThroughTime, through_time.GateValues]]:
    """A plain cell is the user's code. It may refuse a part of a batch, and training must go on."""
    try:
        with cells_restored(excerpt.layer):
            return list(through_time.measure(excerpt, loss_scale))
    except Exception as error:
        if not excerpt.is_plain:
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        message = f"{excerpt.name} has no view through time, as it cannot run again: {cause}"
        warnings.warn(message, stacklevel=1)
        return []


def matrix_gradient_sizes(
    gradients: Mapping[Tensor, Tensor], norms: Tensor, names: Mapping[Tensor, str]
) -> dict[str, float]:
    """The root mean square of each weight matrix's gradient, from the norms of `gradients`."""
    sizes = {}
    for parameter, norm in zip(gradients, norms.tolist(), strict=True):
        if parameter.dim() > 1 and parameter.numel() > 0:
            sizes[names[parameter]] = norm / sqrt(parameter.numel())
    return sizes


def probe_scalars(probe: Probe) -> dict[str, float]:
    """The probe's numbers, by their TensorBoard tags."""
    scalars: dict[str, float | None] = {}
    for layer in probe.layers:
        is_activation = layer.gain is None
        if is_activation:
            scalars[f"activation_mean/{layer.name}"] = layer.mean
            scalars[f"activation_std/{layer.name}"] = layer.std
        scalars[f"delta_norm/{layer.name}"] = layer.delta
        scalars[f"dead_share/{layer.name}"] = layer.dead
        scalars[f"saturated_share/{layer.name}"] = layer.saturated
    for record in probe.through_time:
        scalars[f"through_time/{record.name}/horizon"] = record.horizon
        scalars[f"dead_share/{record.name}"] = record.dead
        for gate, share in record.saturated.items():
            scalars[f"gates/{record.name}/saturated/{gate}"] = share
    return {tag: value for tag, value in scalars.items() if value is not None}
