"""From settings to the data and the model that they describe."""

from typing import Any

import torch
from torch import nn

from handgrad.conf.schema import Config, TrainerConfig
from handgrad.datamodules import DATA, TensorData
from handgrad.errors import UserError
from handgrad.models.registry import MODELS
from handgrad.training.tasks import Classification, Regression, Task

MOST_PARAMETERS = 10**9


def choose_accelerator(config: TrainerConfig) -> str:
    if config.accelerator == "cpu":
        return "cpu"
    if not torch.cuda.is_available() and config.accelerator != "auto":
        raise UserError("trainer=gpu needs a CUDA GPU, and PyTorch finds none: use trainer=cpu")
    return "cuda" if torch.cuda.is_available() else "cpu"


def assemble(config: Config) -> tuple[TensorData, Task]:
    data = DATA.build(**config.data, seed=config.seed)
    sizes: dict[str, Any] = {"input_shape": data.input_shape, "output_size": data.output_size}
    with torch.device("meta"):  # sizes without memory
        count = sum(p.numel() for p in MODELS.build(**config.model, **sizes).parameters())
    if count > MOST_PARAMETERS:
        raise UserError(f"the model has {count:,} parameters, over {MOST_PARAMETERS:,}: shrink it")
    if config.model.get("batch_norm") and data.batch_size == 1:
        raise UserError("batch norm needs a batch to normalise: set data.batch_size to 2 or more")
    torch.manual_seed(config.seed)
    model = MODELS.build(**config.model, **sizes)
    if config.model.get("engine") == "auto":  # torch's convolution and pooling are faster so
        model.to(memory_format=torch.channels_last)
    engine = config.model.get("engine", "auto")
    loss_engine = "auto" if engine == "compiled" else engine
    if data.task == "classification":
        return data, Classification(model, data.output_size, config.optimizer, loss_engine)
    return data, Regression(model, config.optimizer, loss_engine)


def engines_used(model: nn.Module) -> str:
    """The engine that ran the model's recurrent layers or, if it has none, its other layers."""
    recurrent = [m for m in model.modules() if hasattr(m, "hidden_size") and hasattr(m, "bias")]
    layers = recurrent or [m for m in model.modules() if hasattr(m, "engine_used")] or [model]
    return ", ".join(dict.fromkeys(getattr(m, "engine_used", "torch") or "none" for m in layers))
