"""Whether a run fits in memory: a refusal beforehand, and a plain message if it runs out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import nn

from handgrad.conf.schema import Config
from handgrad.errors import UserError
from handgrad.models import layers
from handgrad.models.data_shape import DataShape

SIZE_KEYS = ("data.batch_size", "data.steps", "data.window", "data.size", "data.max_length")
SIZE_KEYS += ("model.hidden_size", "model.hidden_sizes", "model.channels")  # type: ignore[assignment]


def advice(config: Config) -> str:
    groups = {"data": config.data, "model": config.model}
    keys = [key for key in SIZE_KEYS if key.partition(".")[2] in groups[key.partition(".")[0]]]
    return f"lower {' or '.join(keys or SIZE_KEYS[:1])}"


def numbers_kept(model: nn.Module, data_shape: DataShape) -> int:
    """The least that one example needs until its backward pass. `model` may be on "meta"."""
    repeats, count = (
        data_shape.input_shape[0] if data_shape.every_step else 1,
        data_shape.input_size,
    )
    convolutions = [m for m in model.modules() if isinstance(m, layers.Conv2d | nn.Conv2d)]
    for first in convolutions[:1]:
        count += first.out_channels * data_shape.input_size // first.in_channels // 2
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            steps = (
                data_shape.input_shape[0]
                if data_shape.vocabulary
                else data_shape.input_size // layer.input_size
            )
            rows = layer.get_parameter("weight_hh_l0").shape[0]  # gates × hidden
            count += steps * rows * layer.num_layers * (1 + layer.bidirectional)
        elif isinstance(layer, layers.Linear | nn.Linear):
            count += 2 * repeats * layer.out_features
    return count


def refuse_if_too_large(
    config: Config, model: nn.Module, data_shape: DataShape, batch: int, accelerator: str
) -> None:
    weights = sum(parameter.numel() for parameter in model.parameters())
    size = 2 if "16" in config.trainer.precision else 4
    needed = 12 * weights + size * batch * numbers_kept(
        model, data_shape
    )  # with gradient and momentum
    if needed > (memory := _memory(accelerator)):
        raise UserError(
            f"training needs at least {needed / 2**30:,.0f} GiB, and the {accelerator} has "
            f"{memory / 2**30:.0f}: {advice(config)}"
        )


def _memory(accelerator: str) -> float:
    if accelerator == "cuda":
        return torch.cuda.get_device_properties(0).total_memory
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):  # not every system tells
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):  # a container's own
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return min(limits)


@contextmanager
def memory_explained(config: Config) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        ran_out = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (ran_out or any(sign in str(error) for sign in ("allocate memory", "bad_alloc"))):
            raise
        raise UserError(
            f"out of memory: {advice(config)}; trainer.accumulate_grad_batches makes up "
            "for a smaller batch"
        ) from error
