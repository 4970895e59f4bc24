"""From settings to the data and the model that they describe."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from handgrad.conf.schema import Config, TrainerConfig
from handgrad.datamodules import DATA, Data
from handgrad.datamodules.rereading import Original, reread
from handgrad.errors import UserError
from handgrad.models.building import build_model
from handgrad.models.fingerprint import edited_layers
from handgrad.models.layers.operation import Layer
from handgrad.storage.checkpoint import Checkpoint
from handgrad.training.capacity import refuse_if_too_large
from handgrad.training.classification import Classification
from handgrad.training.forecasting import Forecasting
from handgrad.training.language import LanguageModelling
from handgrad.training.regression import Regression
from handgrad.training.task import Task


def choose_accelerator(config: TrainerConfig) -> str:
    if config.accelerator == "cpu":
        return "cpu"
    if not torch.cuda.is_available() and config.accelerator != "auto":
        raise UserError("trainer=gpu needs a CUDA GPU, and PyTorch finds none: use trainer=cpu")
    return "cuda" if torch.cuda.is_available() else "cpu"


def load_data(config: Config, earlier: Checkpoint | None = None) -> Data:
    """With a checkpoint of the same run, the data must be what that was trained on."""
    settings = config.data | {"seed": config.seed}
    if config.model["name"] == "lenet" and settings.get("image") == "auto":
        settings["image"] = "square"  # it takes nothing but images
    if earlier is None:
        return DATA.build(**settings)
    original = Original(
        earlier.preparation, earlier.content["fingerprint"], "first_format" in earlier.content
    )
    as_steps = config.model.get("read") == "pixels" or bool(config.model.get("window"))
    return reread(settings, original, order_matters=as_steps)


def assemble(
    config: Config,
    folders: Sequence[Path] = (),
    accelerator: str | None = None,
    earlier: Checkpoint | None = None,
) -> tuple[Data, Task]:
    """`folders` may hold the user's model class. The model must fit on any `accelerator` given."""
    data = load_data(config, earlier)
    if config.model.get("batch_norm") and data.batch_size == 1:
        raise UserError("batch norm needs a batch to normalise: set data.batch_size to 2 or more")
    batch = (
        data.batch_size
        if data.data_shape.causal
        else min(data.batch_size, len(data.splits["train"]))
    )

    def check(sketch: nn.Module) -> None:
        if accelerator:
            refuse_if_too_large(config, sketch, data.data_shape, batch, accelerator)

    random.seed(config.seed)  # the user's own model may draw from these two
    np.random.seed(config.seed)
    model = build_model(config.model, data.data_shape, config.seed, folders, check)
    return data, make_task(config, data, model)


def make_task(config: Config, data: Data, model: nn.Module) -> Task:
    engine = config.model.get("engine")
    options = config.optimizer, engine if engine in ("autograd", "manual") else "auto"
    if data.task == "language modelling":
        return LanguageModelling(model, *options)
    if data.task == "forecasting":
        return Forecasting(model, *options)
    targets, masked = data.preparation.targets, data.data_shape.every_step
    if data.task == "classification":
        return Classification(model, targets.size, *options, masked, targets.commonest)
    return Regression(model, *options, masked, targets.usual or [0.0], targets.scaler.std)


def engines_used(model: nn.Module) -> str:
    """The engines that ran the model's recurrent layers or, if it has none, its other layers."""
    recurrent = [m for m in model.modules() if isinstance(m, nn.RNNBase | nn.RNNCellBase)]
    others = [m for m in model.modules() if isinstance(m, Layer)]
    layers: Sequence[nn.Module] = recurrent or others or [model]
    return ", ".join(dict.fromkeys(getattr(m, "engine_used", "torch") or "none" for m in layers))


def edits_that_run(task: Task) -> list[str]:
    """A line for each kind of layer whose written code has been edited, with what now runs."""
    lines = []
    for layer in task.modules():
        if isinstance(layer, Layer) and (functions := edited_layers(layer)):
            edited = " and ".join(f"{function}()" for function in functions)
            backward = f"{layer.operation.written_backward.name}()"
            gradient = backward if layer.engine_used == "manual" else "autograd"
            lines.append(f"edited: {edited}; the written code runs, with gradients from {gradient}")
    return list(dict.fromkeys(lines))
