"""The multilayer perceptron: zˡ = Wˡ aˡ⁻¹ + bˡ and aˡ = f(zˡ), layer after layer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from handgrad.errors import UserError, choose, require_positive
from handgrad.models.data_shape import DataShape
from handgrad.models.initialisation import initialise_
from handgrad.models.layers import ACTIVATIONS, BatchNorm, Dropout, Linear
from handgrad.models.registry import MODELS
from handgrad.models.window import on_windows


class HiddenLayer(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: str,
        batch_norm: bool,
        dropout: float,
        residual: bool,
        engine: str,
    ) -> None:
        super().__init__()
        # Batch norm subtracts the mean, and any bias with it; its own β takes that role.
        self.linear = Linear(in_features, out_features, bias=not batch_norm, engine=engine)
        self.norm = BatchNorm(out_features, engine=engine) if batch_norm else None
        self.activation = choose("activation", activation, ACTIVATIONS)(engine=engine)
        self.dropout = Dropout(dropout, engine=engine) if dropout else None
        self.residual = residual

    def forward(self, a_prev: Tensor) -> Tensor:
        z = self.linear(a_prev)  # (batch, out)
        if self.norm is not None:
            z = self.norm(z)
        a = self.activation(z)
        if self.dropout is not None:
            a = self.dropout(a)
        if self.residual:
            a = a + a_prev  # the gradient reaches a_prev unshrunk along this path
        return a


class MLP(nn.Module):
    """Hidden layers of any widths, then a linear output. Each example is flattened first.

    With `residual`, every hidden layer that keeps the width adds its input to its output.
    """

    def __init__(
        self,
        input_size: int,
        hidden_sizes: Sequence[int],
        output_size: int,
        *,
        activation: str = "relu",
        init: str = "kaiming",
        batch_norm: bool = False,
        residual: bool = False,
        dropout: float = 0.0,
        input_dropout: float = 0.0,
        engine: str = "auto",
    ) -> None:
        super().__init__()
        require_positive(hidden_sizes=min(hidden_sizes, default=1))
        widths = [input_size, *hidden_sizes]
        if residual and all(m != n for m, n in pairwise(widths)):
            raise UserError(
                "a residual layer must keep the width: repeat one in hidden_sizes, "
                f"which is {list(hidden_sizes)}"
            )
        self.input_dropout = Dropout(input_dropout, engine=engine) if input_dropout else None
        self.hidden = nn.ModuleList(
            HiddenLayer(m, n, activation, batch_norm, dropout, residual and m == n, engine)
            for m, n in pairwise(widths)
        )
        self.output = Linear(widths[-1], output_size, engine=engine)
        for layer in self.modules():
            if isinstance(layer, Linear):
                initialise_(layer.weight, layer.bias, init)

    def forward(self, x: Tensor) -> Tensor:
        a = x.flatten(1)  # (batch, input)
        if self.input_dropout is not None:
            a = self.input_dropout(a)
        for layer in self.hidden:
            a = layer(a)
        return self.output(a)  # (batch, output): class scores or predicted values


@MODELS.register("mlp")
def build(
    data_shape: DataShape,
    window: int | None = None,
    embedding_size: int = 32,
    engine: str = "auto",
    **options: Any,
) -> nn.Module:
    def make_mlp(input_size: int) -> MLP:
        return MLP(input_size, output_size=data_shape.output_size, engine=engine, **options)

    return on_windows(make_mlp, data_shape, window, embedding_size, engine)
