"""A recurrent layer that reads a whole sequence, with a linear output: y = W′ h."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from handgrad.errors import UserError, choose, unknown
from handgrad.models.layers import Linear
from handgrad.models.recurrent.conversion import revert
from handgrad.models.recurrent.gru import GRU
from handgrad.models.recurrent.initialisation import chrono_, forget_bias_, orthogonal_
from handgrad.models.recurrent.layer import RecurrentLayer
from handgrad.models.recurrent.lstm import LSTM
from handgrad.models.recurrent.peephole import PeepholeLSTM
from handgrad.models.recurrent.rnn import RNN
from handgrad.models.registry import MODELS, Shape


class AsSequence(nn.Module):
    """Reads an image by rows or by pixels, and a vector one number at a time."""

    def __init__(self, read: str = "rows") -> None:
        super().__init__()
        if read not in ("rows", "pixels"):
            raise unknown("way to read an image", read, ("rows", "pixels"))
        self.read = read

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 4:
            x = x.permute(0, 2, 3, 1)  # (batch, height, width, channels)
            return x.flatten(2) if self.read == "rows" else x.flatten(1, 2)
        return x if x.dim() == 3 else x[:, :, None]  # (batch, time, features)


class SequenceModel(nn.Module):
    """`recurrent` is any batch-first layer with torch.nn's interface."""

    def __init__(
        self, reader: AsSequence, recurrent: Any, output_size: int, engine: str = "auto"
    ) -> None:
        super().__init__()
        self.reader, self.recurrent = reader, recurrent
        self.directions = 2 if recurrent.bidirectional else 1
        h_size = recurrent.proj_size or recurrent.hidden_size
        self.output = Linear(self.directions * h_size, output_size, engine=engine)

    def forward(self, x: Tensor) -> Tensor:
        _, final = self.recurrent(self.reader(x))
        h = final[0] if isinstance(final, tuple) else final  # (layers · directions, batch, hidden)
        h = torch.cat(tuple(h[-self.directions :]), dim=1)  # the top layer, having read everything
        return self.output(h)  # (batch, output)


def build(
    kind: type[RecurrentLayer],
    input_shape: Shape,
    output_size: int,
    *,
    read: str = "rows",
    initial_state: str = "zero",
    orthogonal: float | None = None,
    forget_bias: float | None = None,
    chrono: bool = False,
    engine: str = "auto",
    **options: Any,
) -> SequenceModel:
    reader = AsSequence(read)
    _, time, features = reader(torch.empty(1, *input_shape)).shape
    learn = choose("initial state", initial_state, {"zero": False, "learned": True})
    if options.get("dropout") and options.get("num_layers", 1) == 1:
        raise UserError("dropout acts between recurrent layers: set num_layers to 2 or more")
    layer = kind(features, batch_first=True, engine=engine, learn_initial_state=learn, **options)
    if orthogonal is not None:
        orthogonal_(layer, gain=orthogonal)
    if chrono and forget_bias is not None:
        raise UserError("chrono and forget_bias both set the forget gate's bias: choose one")
    if chrono:
        chrono_(layer, max_steps=time)
    if forget_bias is not None:
        forget_bias_(layer, forget_bias)
    return SequenceModel(reader, layer, output_size, "auto" if engine == "compiled" else engine)


def build_baseline(kind: type[RecurrentLayer], **options: Any) -> SequenceModel:
    """The same model, from the same starting weights, on torch.nn's own layer."""
    return revert(build(kind, **options))


for name, kind in (("rnn", RNN), ("gru", GRU), ("lstm", LSTM)):
    MODELS.register(name)(partial(build, kind))
    MODELS.register(f"torch_{name}")(partial(build_baseline, kind))
MODELS.register("peephole_lstm")(partial(build, PeepholeLSTM))
