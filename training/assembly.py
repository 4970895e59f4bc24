"""From settings to the data and the model that they describe."""

import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import nn

from handgrad.conf.schema import Config
from handgrad.datamodules import DATA, Data
from handgrad.datamodules.rereading import Original, reread
from handgrad.errors import UserError
from handgrad.models import Recurrent
from handgrad.models.around_cells import modules_outside_cells
from handgrad.models.building import build_model
from handgrad.models.fingerprint import edited_layers
from handgrad.models.layers.operation import Layer
from handgrad.models.textbook_models import FeedForwardModel, RecurrentModel
from handgrad.storage.checkpoint import Checkpoint
from handgrad.training.capacity import refuse_if_too_large
from handgrad.training.classification import Classification
from handgrad.training.forecasting import Forecasting
from handgrad.training.language import LanguageModelling
from handgrad.training.regression import Regression
from handgrad.training.task import Task


def load_data(config: Config, checkpoint: Checkpoint | None = None) -> Data:
    """If a checkpoint of the run is given, the data must be the same that it was trained on."""
    settings = config.data | {"seed": config.seed}
    # LeNet takes nothing but images, so the rows of a table must be pixels.
    if config.model["name"] == "lenet" and settings.get("image") == "auto":
        settings["image"] = "square"
    if checkpoint is None:
        return DATA.build(**settings)
    was_migrated = "first_format" in checkpoint.content
    original = Original(checkpoint.preparation, checkpoint.content["fingerprint"], was_migrated)
    as_steps = config.model.get("read") == "pixels" or bool(config.model.get("window"))
    return reread(settings, original, order_matters=as_steps)


def assemble(
    config: Config,
    class_folders: Sequence[Path] = (),
    accelerator: str | None = None,
    checkpoint: Checkpoint | None = None,
) -> tuple[Data, Task]:
    """Read the data, and build the model for it. `class_folders` may hold the user's model class.

    If an `accelerator` is given, a model that is too large for its memory is refused.
    """
    data = load_data(config, checkpoint)
    if config.model.get("batch_norm") and data.batch_size == 1:
        raise UserError("batch norm needs a batch to normalise: set data.batch_size to 2 or more")
    batch_size = data.batch_size
    if not data.data_shape.causal:
        batch_size = min(batch_size, len(data.splits["train"]))

    def check_size(model: nn.Module) -> None:
        if accelerator:
            refuse_if_too_large(config, model, data.data_shape, batch_size, accelerator)

    # The user's own model may draw random numbers from Python or NumPy.
    random.seed(config.seed)
    np.random.seed(config.seed)
    model = build_model(config.model, data.data_shape, config.seed, class_folders, check_size)
    return data, make_task(config, data, model)


def make_task(config: Config, data: Data, model: nn.Module) -> Task:
    optimizer = config.optimizer
    # The loss uses the model's engine, if it has an engine of that name.
    engine = config.model.get("engine", "auto")
    if engine not in ("autograd", "manual"):
        engine = "auto"
    if data.task == "language modelling":
        return LanguageModelling(model, optimizer, engine)
    if data.task == "forecasting":
        return Forecasting(model, optimizer, engine)
    targets, masked = data.preparation.targets, data.data_shape.every_step
    if data.task == "classification":
        return Classification(model, targets.size, optimizer, engine, masked, targets.commonest)
    return Regression(model, optimizer, engine, masked, targets.usual or [0.0], targets.scaler.std)


def engines_used(model: nn.Module) -> str:
    """The engines that ran the model's recurrent layers or, if it has none, its other layers."""
    outer = modules_outside_cells(model).values()
    recurrent = [m for m in outer if isinstance(m, nn.RNNBase | nn.RNNCellBase | Recurrent)]
    others = [m for m in model.modules() if isinstance(m, Layer)]
    layers: Sequence[nn.Module] = recurrent or others or [model]
    # torch.nn's own layers have no `engine_used`, and ours have None until they have run.
    engines = [getattr(layer, "engine_used", "torch") or "none" for layer in layers]
    return ", ".join(dict.fromkeys(engines))


def not_compiled(model: nn.Module) -> list[str]:
    """A line for each reason why a plain cell's latest call was left to the Python loop."""
    layers = [m for m in model.modules() if isinstance(m, Recurrent) and m.engine == "auto"]
    obstacles = dict.fromkeys(layer.obstacle for layer in layers if layer.obstacle)
    return [f"not compiled, so a Python loop runs the steps: {why}" for why in obstacles]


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


def unmeasured(task: Task) -> list[str]:
    """A line for a model that the diagnosis cannot see into, where no findings prove little."""
    if not any(isinstance(m, FeedForwardModel | RecurrentModel) for m in task.modules()):
        return []
    return [
        "only the weights' gradients of a textbook network are measured; for each layer, gate and "
        "time step, use model=mlp, lenet, rnn or lstm"
    ]
