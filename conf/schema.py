"""Every setting, with its type and default. The YAML files beside this one change a few each."""

from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from handgrad.errors import UserError, require_positive, unknown

PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed", "32", "64")


@dataclass
class ModelConfig:
    name: str = "???"
    engine: str = "auto"  # auto, autograd, manual; for recurrent models also compiled
    dropout: float = 0.0


@dataclass
class FeedForwardConfig(ModelConfig):
    hidden_sizes: list[int] = field(default_factory=list)
    activation: str = "relu"  # sigmoid, tanh, relu, leaky_relu, elu
    init: str = "kaiming"  # zeros, normal, xavier, kaiming
    batch_norm: bool = False


@dataclass
class MLPConfig(FeedForwardConfig):
    residual: bool = False  # each hidden layer that keeps the width adds its input


@dataclass
class LeNetConfig(FeedForwardConfig):
    channels: list[int] = field(default_factory=list)  # one convolution and pooling each
    kernel_size: int = 5
    pooling: str = "max"  # max, average


@dataclass
class RecurrentConfig(ModelConfig):
    hidden_size: int = 64
    num_layers: int = 1
    bidirectional: bool = False
    read: str = "rows"  # how an image becomes a sequence: rows, pixels
    initial_state: str = "zero"  # zero, learned
    orthogonal: float | None = None  # start each recurrent matrix orthogonal, with this gain


@dataclass
class RNNConfig(RecurrentConfig):
    nonlinearity: str = "tanh"  # tanh, relu, identity


@dataclass
class GRUConfig(RecurrentConfig):
    forget_bias: float | None = None  # the forget (or update) gate's starting bias
    chrono: bool = False  # spread that bias for memories up to the sequence's length


@dataclass
class LSTMConfig(GRUConfig):
    proj_size: int = 0


@dataclass
class DataConfig:
    name: str = "???"
    batch_size: int = 128
    val_fraction: float = 0.1  # the share of the training set held out for validation
    split_seed: int = 0  # apart from `seed`, so that runs share their validation set


@dataclass
class IdxConfig(DataConfig):
    root: str | None = None  # the folder with the four idx files; without it, they are downloaded


@dataclass
class OptimizerConfig:
    name: str = "adam"  # sgd, adam, adamw
    lr: float = 4e-3
    momentum: float = 0.9  # for Adam and AdamW, this is β₁
    weight_decay: float = 0.0  # on weight matrices and kernels, never on biases
    schedule: str = "cosine"  # constant, cosine, linear, step
    warmup: float = 0.0  # the share of all steps in which the rate climbs from zero

    def __post_init__(self) -> None:
        _require_between("optimizer.lr", self.lr, 0, 1e12)
        _require_between("optimizer.weight_decay", self.weight_decay, 0, 1e12)
        _require_between("optimizer.momentum", self.momentum, 0, 1)
        _require_between("optimizer.warmup", self.warmup, 0, 1)


@dataclass
class TrainerConfig:
    accelerator: str = "auto"  # auto (CUDA if present, else CPU), cpu, gpu
    devices: int = 1
    precision: str = "32-true"  # 32-true, 64-true, bf16-mixed, 16-mixed
    max_epochs: int = 10
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str = "norm"  # norm, value
    accumulate_grad_batches: int = 1
    monitor: str = "val/loss"  # what picks the best checkpoint: val/loss, val/acc
    patience: int | None = None  # stop after this many epochs without a better `monitor`

    def __post_init__(self) -> None:
        positive = ("max_epochs", "accumulate_grad_batches", "patience", "devices")
        _require_positive("trainer", self, *positive)
        _require_between("trainer.gradient_clip_val", self.gradient_clip_val or 0, 0, float("inf"))
        if self.devices > 1:
            raise UserError("handgrad trains on one device: set trainer.devices=1")
        for key, known in (
            ("accelerator", ("auto", "cpu", "gpu", "cuda")),
            ("precision", PRECISIONS),
            ("gradient_clip_algorithm", ("norm", "value")),
        ):
            if getattr(self, key) not in known:
                raise unknown(f"trainer.{key}", getattr(self, key), known)


@dataclass
class GradientsConfig:
    enabled: bool = True
    points: int = 250  # how many times in a run the norms are written
    probes: int = 20  # and how many steps get histograms, δ, activations and the view through time
    include: str | None = None  # a regular expression: only such parameters and layers get tags

    def __post_init__(self) -> None:
        _require_positive("gradients", self, "points", "probes")


@dataclass
class Config:
    name: str = "${model.name}_${data.name}"  # runs go in outputs/<name>/
    run_dir: str | None = None  # or exactly here
    seed: int = 0
    model: Any = "???"
    data: Any = "???"
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    gradients: GradientsConfig = field(default_factory=GradientsConfig)

    def __post_init__(self) -> None:
        _require_between("seed", self.seed, 0, 2**32)


SCHEMAS: dict[str, dict[str, type]] = {
    "model": {
        "mlp": MLPConfig,
        "lenet": LeNetConfig,
        "rnn": RNNConfig,
        "gru": GRUConfig,
        "lstm": LSTMConfig,
    },
    "data": {"data": DataConfig, "idx": IdxConfig},
}
"""A YAML file in one of these groups takes a schema with `defaults: [/schema/NAME@_here_]`."""


def _require_positive(group: str, config: object, *keys: str) -> None:
    values = {f"{group}.{key}": getattr(config, key) for key in keys}
    require_positive(**{key: value for key, value in values.items() if value is not None})


def _require_between(key: str, value: float, low: float, high: float) -> None:
    if not low <= value < high:
        limit = f"below {high:.12g}" if isfinite(high) else "finite"
        raise UserError(f"{key} must be at least {low} and {limit}, got {value}")
