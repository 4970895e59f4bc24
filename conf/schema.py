"""A run's settings, with their types and defaults. Each YAML file here changes a few."""

from copy import deepcopy
from dataclasses import dataclass, field
from math import inf, isfinite
from typing import Any

from handgrad.conf.data_schema import DATA_SCHEMAS
from handgrad.conf.model_schema import MODEL_SCHEMAS
from handgrad.errors import UserError, require_positive, unknown

ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps")
PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed", "32", "64")
MOST_DEVICES = 64

# The keys that `handgrad resume` may set. Changing any other would make it a different run.
CHANGEABLE = (
    "trainer.max_epochs",
    "trainer.patience",
    "trainer.gradient_clip_val",
    "trainer.accelerator",
    "trainer.checkpoint_minutes",
    "optimizer.lr",
    "model.engine",
    "data.path",
    "data.root",
    "data.num_workers",
    "data.header",
    "data.decimal",
    "data.date_order",
    "data.missing",
    "gradients.enabled",
    "gradients.points",
    "gradients.probes",
)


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
    accelerator: str = "auto"  # auto (CUDA if present, else CPU), cpu, gpu, mps (a Mac's GPU)
    devices: int = 1  # processes on each machine; -1 is one for each GPU, or two on the CPU
    num_nodes: int = 1
    precision: str = "32-true"  # 32-true, 64-true, bf16-mixed, 16-mixed
    max_epochs: int | str = 10  # or auto: enough for about 1,500 steps
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str = "norm"  # norm, value
    accumulate_grad_batches: int = 1
    # What picks the best checkpoint: val/loss, or a metric such as val/acc.
    monitor: str = "val/loss"
    patience: int | str | None = None  # stop after this many epochs without a better `monitor`
    checkpoint_minutes: float = 2.0  # between saves within an epoch

    def __post_init__(self) -> None:
        _require_positive("trainer", self, "accumulate_grad_batches", "num_nodes")
        for key in ("max_epochs", "patience"):
            value = getattr(self, key)
            if isinstance(value, str) and value != "auto":
                raise UserError(f"trainer.{key} must be a whole number or auto, got {value!r}")
            if value != "auto":
                _require_positive("trainer", self, key)
        _require_between("trainer.gradient_clip_val", self.gradient_clip_val or 0, 0, inf)
        _require_between("trainer.checkpoint_minutes", self.checkpoint_minutes, 0, inf)
        if self.devices != -1 and self.devices not in range(1, MOST_DEVICES + 1):
            raise UserError(
                f"trainer.devices must be -1, or 1 to {MOST_DEVICES}, got {self.devices}"
            )
        _require_one_of("trainer.accelerator", self.accelerator, ACCELERATORS)
        _require_one_of("trainer.precision", self.precision, PRECISIONS)
        _require_one_of(
            "trainer.gradient_clip_algorithm", self.gradient_clip_algorithm, ("norm", "value")
        )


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
    variant: str | None = None  # which of `variants` applies
    variants: dict[str, Any] = field(default_factory=dict)  # named sets of settings, to sweep over
    show: list[str] = field(default_factory=list)  # the metrics in a sweep's table and plot
    model: Any = "???"
    data: Any = "???"
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    gradients: GradientsConfig = field(default_factory=GradientsConfig)

    def __post_init__(self) -> None:
        _require_between("seed", self.seed, 0, 2**32)

    @staticmethod
    def from_plain(values: dict[str, Any]) -> "Config":
        """The inverse of `dataclasses.asdict`."""
        settings = deepcopy(values)
        settings["optimizer"] = OptimizerConfig(**settings["optimizer"])
        settings["trainer"] = TrainerConfig(**settings["trainer"])
        settings["gradients"] = GradientsConfig(**settings["gradients"])
        return Config(**settings)


# A YAML file in one of these groups takes a schema with `defaults: [/schema/NAME@_here_]`.
SCHEMAS = {"model": MODEL_SCHEMAS, "data": DATA_SCHEMAS}


def _require_one_of(key: str, value: str, known: tuple[str, ...]) -> None:
    if value not in known:
        raise unknown(key, value, known)


def _require_positive(group: str, config: object, *keys: str) -> None:
    values = {f"{group}.{key}": getattr(config, key) for key in keys}
    require_positive(**{key: value for key, value in values.items() if value is not None})


def _require_between(key: str, value: float, low: float, high: float) -> None:
    if not low <= value < high:
        limit = f"below {high:.12g}" if isfinite(high) else "finite"
        raise UserError(f"{key} must be at least {low} and {limit}, got {value}")
