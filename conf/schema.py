"""Every setting, with its type and default. The YAML files beside this one change a few each."""

from copy import deepcopy
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from handgrad.errors import UserError, require_positive, unknown

PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed", "32", "64")
MOST_DEVICES = 64
CHANGEABLE = (
    "trainer.max_epochs", "trainer.patience", "trainer.gradient_clip_val", "trainer.accelerator",
    "trainer.checkpoint_minutes", "optimizer.lr", "model.engine", "data.path", "data.root",
    "data.num_workers", "gradients.enabled", "gradients.points", "gradients.probes",
)  # fmt: skip
"""What `handgrad resume` may set. Anything else would make it another run."""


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
    input_dropout: float = 0.0
    window: int | None = None  # of a sequence, read only this many last steps
    embedding_size: int = 32  # for tokens


@dataclass
class LeNetConfig(FeedForwardConfig):
    channels: list[int] = field(default_factory=list)  # one convolution and pooling each
    kernel_size: int = 5
    stack: int = 1  # the convolutions before each pooling
    pooling: str = "max"  # max, average


@dataclass
class RecurrentConfig(ModelConfig):
    hidden_size: int = 64
    num_layers: int = 1
    bidirectional: bool = False
    read: str = "rows"  # how an image becomes a sequence: rows, pixels
    embedding_size: int = 32  # for tokens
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
class BatchingConfig:
    name: str = "???"
    batch_size: int = 128  # for each device
    num_workers: int = 0  # processes that make batches; they help only with large images
    val_fraction: float = 0.1  # the share held out for validation


@dataclass
class DataConfig(BatchingConfig):
    split_seed: int = 0  # apart from `seed`, so that runs share their validation set


@dataclass
class ImagesConfig(DataConfig):
    shift: float = 0.0  # distort training images by up to this many pixels,
    rotate: float = 0.0  # degrees,
    zoom: float = 0.0  # and share of their size
    flip: bool = False  # and mirror half of them


@dataclass
class IdxConfig(ImagesConfig):
    root: str | None = None  # the folder with the four idx files; without it, they are downloaded


@dataclass
class AddingConfig(DataConfig):
    examples: int = 20_000
    steps: int = 100


@dataclass
class CopyConfig(DataConfig):
    examples: int = 20_000
    length: int = 3  # the symbols to remember
    distance: int = 20  # the steps between them and the question
    symbols: int = 8
    noise: bool = False  # unmarked symbols fill those steps


@dataclass
class AgreementConfig(DataConfig):
    examples: int = 10_000
    distractors: int | None = None  # nouns before the verb in the test; otherwise 0 to 4


@dataclass
class OwnData:
    path: str = "???"
    test_fraction: float = 0.2


@dataclass
class ImageFolderConfig(OwnData, ImagesConfig):
    size: int = 32  # every image is stretched to size × size


@dataclass
class ArraysConfig(OwnData, ImagesConfig):
    task: str = "auto"  # auto, classification, regression


@dataclass
class TextConfig(OwnData, BatchingConfig):
    val_fraction: float = 0.05
    test_fraction: float = 0.1
    encoding: str = "utf-8"
    level: str = "characters"  # characters, words
    vocabulary: int = 10_000  # the commonest tokens; the rest share one
    steps: int = 64  # how far back the gradient goes


@dataclass
class ColumnsConfig(OwnData):
    target: str | None = None
    ignore: list[str] = field(default_factory=list)
    encoding: str = "utf-8"
    decimal: str | None = None  # point, comma; needed only where the file does not show it
    date_order: str | None = None  # dmy, mdy; likewise


@dataclass
class TableConfig(ColumnsConfig, DataConfig):
    task: str = "auto"  # auto, classification, regression
    categories: list[str] = field(default_factory=list)  # columns whose numbers are only labels
    text: str | None = None  # the column to read as a sequence
    level: str = "words"
    vocabulary: int = 10_000
    max_length: int = 512  # the tokens of a text that are read


@dataclass
class SeriesConfig(ColumnsConfig, BatchingConfig):
    horizon: int = 1  # the steps to forecast
    window: int | None = None  # the steps to read: 96, or fewer for a short series
    time: str | None = None  # the column that orders the rows
    columns: list[str] = field(default_factory=list)  # the inputs; otherwise those that help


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
    devices: int = 1  # processes on each machine; -1 is one for each GPU, or two on the CPU
    num_nodes: int = 1
    precision: str = "32-true"  # 32-true, 64-true, bf16-mixed, 16-mixed
    max_epochs: int = 10
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str = "norm"  # norm, value
    accumulate_grad_batches: int = 1
    monitor: str = (
        "val/loss"  # what picks the best checkpoint: val/loss, or a metric such as val/acc
    )
    patience: int | None = None  # stop after this many epochs without a better `monitor`
    checkpoint_minutes: float = 2.0  # between saves within an epoch

    def __post_init__(self) -> None:
        positive = ("max_epochs", "accumulate_grad_batches", "patience", "num_nodes")
        _require_positive("trainer", self, *positive)
        _require_between("trainer.gradient_clip_val", self.gradient_clip_val or 0, 0, float("inf"))
        _require_between("trainer.checkpoint_minutes", self.checkpoint_minutes, 0, float("inf"))
        if self.devices not in (-1, *range(1, MOST_DEVICES + 1)):
            raise UserError(
                f"trainer.devices must be -1, or 1 to {MOST_DEVICES}, got {self.devices}"
            )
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
        """The way back from `asdict`."""
        kinds = {
            "optimizer": OptimizerConfig,
            "trainer": TrainerConfig,
            "gradients": GradientsConfig,
        }
        plain = deepcopy(values)
        return Config(**plain | {group: kind(**plain[group]) for group, kind in kinds.items()})


SCHEMAS: dict[str, dict[str, type]] = {
    "model": {
        "mlp": MLPConfig,
        "lenet": LeNetConfig,
        "rnn": RNNConfig,
        "gru": GRUConfig,
        "lstm": LSTMConfig,
    },
    "data": {
        "data": DataConfig,
        "images": ImagesConfig,
        "idx": IdxConfig,
        "adding": AddingConfig,
        "copy": CopyConfig,
        "agreement": AgreementConfig,
        "text": TextConfig,
        "table": TableConfig,
        "series": SeriesConfig,
        "arrays": ArraysConfig,
        "image_folder": ImageFolderConfig,
    },
}
"""A YAML file in one of these groups takes a schema with `defaults: [/schema/NAME@_here_]`."""


def _require_positive(group: str, config: object, *keys: str) -> None:
    values = {f"{group}.{key}": getattr(config, key) for key in keys}
    require_positive(**{key: value for key, value in values.items() if value is not None})


def _require_between(key: str, value: float, low: float, high: float) -> None:
    if not low <= value < high:
        limit = f"below {high:.12g}" if isfinite(high) else "finite"
        raise UserError(f"{key} must be at least {low} and {limit}, got {value}")
