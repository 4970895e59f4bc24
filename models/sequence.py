"""A recurrent layer with a linear output, y = W′ h, after the last step or at every step."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from handgrad.errors import UserError, choose
from handgrad.models.data_shape import DataShape
from handgrad.models.layers import Dropout, Linear
from handgrad.models.packing import pack, pad
from handgrad.models.reading import reader_for
from handgrad.models.recurrent.conversion import with_torchs_layers
from handgrad.models.recurrent.gru import GRU
from handgrad.models.recurrent.initialisation import chrono_, forget_bias_, orthogonal_
from handgrad.models.recurrent.layer import RecurrentLayer
from handgrad.models.recurrent.lstm import LSTM
from handgrad.models.recurrent.module import State
from handgrad.models.recurrent.peephole import PeepholeLSTM
from handgrad.models.recurrent.rnn import RNN
from handgrad.models.registry import MODELS


class SequenceModel(nn.Module):
    """`recurrent` is any batch-first layer with torch.nn's interface.

    `h_size` is the width of one direction's output, for a layer that does not state it.
    """

    lengths_on_cpu = True  # packing reads them there, and would otherwise wait for the GPU

    def __init__(
        self,
        reader: nn.Module,
        recurrent: Any,
        output_size: int,
        every_step: bool = False,
        dropout: float = 0.0,
        engine: str = "auto",
        h_size: int | None = None,
    ) -> None:
        super().__init__()
        self.reader, self.recurrent, self.every_step = reader, recurrent, every_step
        self.directions = 2 if recurrent.bidirectional else 1
        h_size = h_size or recurrent.proj_size or recurrent.hidden_size
        self.dropout = Dropout(dropout, engine=engine) if dropout else None
        self.output = Linear(self.directions * h_size, output_size, engine=engine)

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, side: Tensor | None = None
    ) -> Tensor:
        return self.carry(x, None, lengths, side)[0]

    def carry(
        self,
        x: Tensor,
        state: State | None,
        lengths: Tensor | None = None,
        side: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """The output, and the state to go on from."""
        x = self.reader(x, side)  # (batch, time, features)
        if lengths is None:
            h, state = self.recurrent(x, state)
        else:
            h, state = self.recurrent(pack(x, lengths), state)
            if self.every_step:
                h = pad(h, time=x.shape[1])
        if not self.every_step:
            h = self.last_h(h, state, lengths)
        if self.dropout is not None:
            h = self.dropout(h)
        return self.output(h), state  # (batch, [time,] output)

    def last_h(self, h: Any, state: Any, lengths: Tensor | None) -> Tensor:
        """The top layer's h, having read everything."""
        # The final h of each layer and direction: (layers · directions, batch, hidden)
        final = state[0] if isinstance(state, tuple) else state
        return torch.cat([final[place] for place in range(-self.directions, 0)], dim=1)


def learns_initial_state(initial_state: str) -> bool:
    return choose("initial state", initial_state, {"zero": False, "learned": True})


def require_no_look_ahead(bidirectional: bool, data_shape: DataShape) -> None:
    if bidirectional and data_shape.causal:
        raise UserError("a bidirectional model would read the very tokens that it must predict")


def build(
    kind: type[RecurrentLayer],
    data_shape: DataShape,
    *,
    read: str = "rows",
    embedding_size: int = 32,
    initial_state: str = "zero",
    orthogonal: float | None = None,
    forget_bias: float | None = None,
    chrono: bool = False,
    dropout: float = 0.0,
    engine: str = "auto",
    **options: Any,
) -> SequenceModel:
    plain_engine = "auto" if engine == "compiled" else engine
    reader, time, features = reader_for(data_shape, read, embedding_size, plain_engine)
    learn = learns_initial_state(initial_state)
    if options.get("num_layers", 1) > 1:
        options["dropout"] = dropout  # between the stacked layers, as well as after the last
    require_no_look_ahead(options.get("bidirectional", False), data_shape)
    layer = kind(features, batch_first=True, engine=engine, learn_initial_state=learn, **options)
    if orthogonal is not None:
        orthogonal_(layer, gain=orthogonal)
    if chrono and forget_bias is not None:
        raise UserError("chrono and forget_bias both set the forget gate's bias: choose one")
    if chrono:
        chrono_(layer, max_steps=time)
    if forget_bias is not None:
        forget_bias_(layer, forget_bias)
    return SequenceModel(
        reader, layer, data_shape.output_size, data_shape.every_step, dropout, plain_engine
    )


def build_baseline(
    kind: type[RecurrentLayer], data_shape: DataShape, **options: Any
) -> SequenceModel:
    """The same model, from the same starting weights, on torch.nn's own layer."""
    if options.get("initial_state") == "learned" or options.get("nonlinearity") == "identity":
        raise UserError("torch.nn has no learned initial state, and no RNN without an activation")
    return with_torchs_layers(build(kind, data_shape, **options))


for name, kind in (("rnn", RNN), ("gru", GRU), ("lstm", LSTM)):
    MODELS.register(name)(partial(build, kind))
    MODELS.register(f"torch_{name}")(partial(build_baseline, kind))
MODELS.register("peephole_lstm")(partial(build, PeepholeLSTM))
