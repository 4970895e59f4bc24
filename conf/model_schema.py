"""The keys of `model`, with their types and defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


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
class SequenceConfig(ModelConfig):
    hidden_size: int = 64
    num_layers: int = 1
    bidirectional: bool = False
    read: str = "rows"  # how an image becomes a sequence: rows, pixels
    embedding_size: int = 32  # for tokens
    initial_state: str = "zero"  # zero, learned


@dataclass
class CellConfig(SequenceConfig):
    cell: str = "lem"  # a published cell, or your own as FILE.py:CLASS or MODULE:CLASS
    arguments: dict[str, Any] = field(default_factory=dict)  # for its constructor, after the sizes
    returns: str | None = None  # "state" or "output, state", if trying the cell cannot tell


@dataclass
class RecurrentConfig(SequenceConfig):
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
class TextbookConfig:
    """A textbook network has one form, so it takes sizes and no other options."""

    name: str = "???"


@dataclass
class TextbookMLPConfig(TextbookConfig):
    hidden_sizes: list[int] = field(default_factory=list)
    embedding_size: int = 32  # for tokens


@dataclass
class TextbookRecurrentConfig(TextbookConfig):
    hidden_size: int = 64
    read: str = "rows"  # how an image becomes a sequence: rows, pixels
    embedding_size: int = 32  # for tokens


MODEL_SCHEMAS: dict[str, type] = {
    "mlp": MLPConfig,
    "lenet": LeNetConfig,
    "rnn": RNNConfig,
    "gru": GRUConfig,
    "lstm": LSTMConfig,
    "cell": CellConfig,
    "textbook": TextbookConfig,
    "textbook_mlp": TextbookMLPConfig,
    "textbook_recurrent": TextbookRecurrentConfig,
}


def source_name(model: Mapping[str, Any]) -> str:
    """Whose code a model's settings name: a built-in name, or MODULE:CLASS for the user's own."""
    return str(model.get("cell")) if model["name"] == "cell" else model["name"]
