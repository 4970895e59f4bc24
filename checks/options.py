"""What `handgrad compare` can vary. Each field is one of its flags."""

from dataclasses import dataclass, field
from typing import Any

from handgrad.errors import require_positive


def _flag(default: Any, help: str, choices: tuple[str, ...] | None = None) -> Any:
    return field(default=default, metadata={"help": help, "choices": choices})


@dataclass(frozen=True)
class Options:
    steps: int = _flag(20, "time steps")
    batch: int = _flag(4, "examples")
    input_size: int = _flag(10, "input features, or a convolution's input channels")
    hidden_size: int = _flag(24, "units, classes, or a convolution's output channels")
    num_layers: int = _flag(1, "stacked recurrent layers")
    proj_size: int = _flag(0, "an LSTM's projection")
    nonlinearity: str = _flag("tanh", "an RNN's activation", ("tanh", "relu", "identity"))
    dropout: float = _flag(0.0, "dropout between recurrent layers")
    bidirectional: bool = _flag(False, "read in both directions")
    batch_first: bool = _flag(False, "pass (batch, time, features)")
    packed: bool = _flag(False, "pass a PackedSequence of unequal lengths")
    no_bias: bool = _flag(False, "leave out the biases")
    image_size: int = _flag(12, "height and width, for convolution and pooling")
    kernel_size: int = _flag(3, "for convolution and pooling")
    stride: int = _flag(2, "for convolution and pooling")
    padding: int = _flag(1, "for convolution")
    device: str = _flag("cpu", "cpu, cuda, cuda:1, ...")
    dtype: str = _flag("float64", "precision", ("float64", "float32", "bfloat16", "float16"))
    against: str = _flag("auto", "a class's torch.nn twin", ("auto", "lstm", "gru", "rnn", "none"))
    seed: int = _flag(0, "for weights and inputs")

    def __post_init__(self) -> None:
        sizes = ("steps", "batch", "input_size", "hidden_size", "image_size", "kernel_size")
        require_positive(**{f"--{name.replace('_', '-')}": getattr(self, name) for name in sizes})
