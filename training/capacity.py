"""Whether a run fits in memory: a refusal beforehand, and a plain message if it runs out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import nn

from handgrad.conf.schema import Config
from handgrad.devices.memory import is_out_of_memory
from handgrad.errors import UserError
from handgrad.models.cell_model import CellModel
from handgrad.models.data_shape import DataShape
from handgrad.models.twins import with_ours

CONVOLUTIONS = with_ours(nn.Conv2d)
LINEAR_LAYERS = with_ours(nn.Linear)

# The settings that decide how much memory a run needs.
SIZE_KEYS = {
    "data": ("batch_size", "steps", "window", "size", "max_length"),
    "model": ("hidden_size", "hidden_sizes", "channels"),
}
BYTES_PER_WEIGHT = 12  # the weight, its gradient and its momentum, each in float32


def advice(config: Config) -> str:
    """Which of this run's settings to lower."""
    keys = [f"data.{key}" for key in SIZE_KEYS["data"] if key in config.data]
    keys += [f"model.{key}" for key in SIZE_KEYS["model"] if key in config.model]
    return "lower " + " or ".join(keys or ["data.batch_size"])


def numbers_kept(model: nn.Module, data_shape: DataShape) -> int:
    """A lower bound on how many numbers the forward pass of one example keeps for backward.

    Only the layers' sizes are read, so `model` may be on the "meta" device.
    """
    count = data_shape.input_size
    convolutions = [m for m in model.modules() if isinstance(m, CONVOLUTIONS)]
    if convolutions:
        # The first convolution's output is counted at half the area of the image.
        first = convolutions[0]
        count += first.out_channels * data_shape.input_size // first.in_channels // 2
    if isinstance(model, CellModel):
        count += model.cell_outputs
    outputs_per_example = data_shape.input_shape[0] if data_shape.every_step else 1
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            count += _gate_values(layer, data_shape)
        elif isinstance(layer, LINEAR_LAYERS):
            count += 2 * outputs_per_example * layer.out_features
    return count


def _gate_values(layer: nn.RNNBase, data_shape: DataShape) -> int:
    if data_shape.vocabulary:
        steps = data_shape.input_shape[0]
    else:
        steps = data_shape.input_size // layer.input_size
    values_per_step = layer.get_parameter("weight_hh_l0").shape[0]  # gates × hidden
    directions = 2 if layer.bidirectional else 1
    return steps * values_per_step * layer.num_layers * directions


def refuse_if_too_large(
    config: Config, model: nn.Module, data_shape: DataShape, batch_size: int, accelerator: str
) -> None:
    weights = sum(parameter.numel() for parameter in model.parameters())
    activations = batch_size * numbers_kept(model, data_shape)
    bytes_per_activation = 2 if "16" in config.trainer.precision else 4
    needed = BYTES_PER_WEIGHT * weights + bytes_per_activation * activations
    memory = _memory(accelerator)
    if needed > memory:
        raise UserError(
            f"training needs at least {needed / 2**30:,.0f} GiB, and the {accelerator} has "
            f"{memory / 2**30:.0f}: {advice(config)}"
        )


def _memory(accelerator: str) -> float:
    if accelerator == "cuda":
        return torch.cuda.get_device_properties(0).total_memory
    limits = [float("inf")]
    # Not every system tells its memory, and a container may have a lower limit of its own.
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return min(limits)


@contextmanager
def memory_explained(config: Config) -> Iterator[None]:
    """Turn running out of memory into a `UserError` that names the settings to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"out of memory: {advice(config)}; trainer.accumulate_grad_batches makes up "
            "for a smaller batch"
        ) from error
