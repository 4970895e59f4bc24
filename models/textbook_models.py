"""`model=textbook_lstm` and the other three: the textbook pages, fitted to any data.

The pages stay plain because what training needs is here: reading an example, the output layer,
sequences of unequal length, and mixed precision.
"""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from handgrad.errors import UserError, require_positive
from handgrad.models.data_shape import DataShape
from handgrad.models.layers import Linear
from handgrad.models.lenet import LENET5_SIDE
from handgrad.models.reading import reader_for
from handgrad.models.recurrent.engines.bridge import without_autocast
from handgrad.models.registry import MODELS
from handgrad.models.textbook.lenet import LeNet
from handgrad.models.textbook.lstm import LSTM
from handgrad.models.textbook.mlp import MLP
from handgrad.models.textbook.rnn import RNN
from handgrad.models.window import on_windows

ENGINE = "manual"  # the layers around a page use their hand-written gradients too


def _run_page(page: nn.Module, x: Tensor, *state: Any) -> Any:
    """A page computes in the one precision that its weights have, even under mixed precision."""
    with without_autocast(x.device):
        return page(x.to(next(page.parameters()).dtype), *state)


class FeedForwardModel(nn.Module):
    engine_used = ENGINE

    def __init__(self, reader: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.reader, self.network = reader, network

    def forward(self, x: Tensor) -> Tensor:
        return _run_page(self.network, self.reader(x))


class RecurrentModel(nn.Module):
    """The page's h goes through a linear output, y = W′ h, after the last step or at every step."""

    def __init__(
        self, reader: nn.Module, recurrent: nn.Module, output: Linear, every_step: bool
    ) -> None:
        super().__init__()
        self.reader, self.recurrent, self.output = reader, recurrent, output
        self.every_step = every_step

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, side: Tensor | None = None
    ) -> Tensor:
        return self.carry(x, None, lengths, side)[0]

    def carry(
        self, x: Tensor, state: Any, lengths: Tensor | None = None, side: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """The output, and the state to go on from."""
        x = self.reader(x, side).transpose(0, 1)  # (time, batch, features)
        outputs, state = _run_page(self.recurrent, x, state)
        if self.every_step:
            h = outputs.transpose(0, 1)  # (batch, time, hidden)
        elif lengths is None:
            h = outputs[-1]  # (batch, hidden)
        else:  # each sequence's own last step; the padding after it has no effect on that h
            h = outputs[lengths - 1, torch.arange(lengths.shape[0], device=x.device)]
        return self.output(h), state


@MODELS.register("textbook_mlp")
def build_mlp(
    data_shape: DataShape, hidden_sizes: Sequence[int], embedding_size: int = 32
) -> nn.Module:
    require_positive(hidden_sizes=min(hidden_sizes, default=1))

    def make_mlp(input_size: int) -> nn.Module:
        sizes = [input_size, *hidden_sizes, data_shape.output_size]
        return FeedForwardModel(nn.Flatten(), MLP(sizes))

    return on_windows(make_mlp, data_shape, None, embedding_size, ENGINE)


@MODELS.register("textbook_lenet")
def build_lenet(data_shape: DataShape) -> nn.Module:
    shape = data_shape.input_shape
    if len(shape) == 1 or data_shape.padded or data_shape.every_step:
        raise UserError("textbook_lenet needs images, with one target each: try model=textbook_mlp")
    stages: OrderedDict[str, nn.Module] = OrderedDict()
    if len(shape) == 2:
        stages["grey"] = nn.Unflatten(1, (1, shape[0]))
    stages["resize"] = nn.Upsample((LENET5_SIDE, LENET5_SIDE), mode="bilinear")
    colours = shape[0] if len(shape) == 3 else 1
    return FeedForwardModel(nn.Sequential(stages), LeNet(colours, data_shape.output_size))


def build_recurrent(
    kind: type[RNN | LSTM],
    data_shape: DataShape,
    hidden_size: int,
    read: str = "rows",
    embedding_size: int = 32,
) -> nn.Module:
    require_positive(hidden_size=hidden_size)
    reader, _, features = reader_for(data_shape, read, embedding_size, ENGINE)
    recurrent = kind(features, hidden_size)
    output = Linear(hidden_size, data_shape.output_size, engine=ENGINE)
    return RecurrentModel(reader, recurrent, output, data_shape.every_step)


MODELS.register("textbook_rnn")(partial(build_recurrent, RNN))
MODELS.register("textbook_lstm")(partial(build_recurrent, LSTM))
