"""The plain recurrent network: h = g(a_h), where a_h = W_hh h_prev + W_ih x + b.

Each step back in time multiplies the gradient by g′ and by W_hh. Their powers make it vanish or
explode. Every tensor below is (batch, hidden), and `dv` means ∂L/∂v.
"""

from typing import Any

from torch import Tensor, nn, relu, tanh, where

from handgrad.errors import choose
from handgrad.models.recurrent.cell import RecurrentCell
from handgrad.models.recurrent.equations import Equations
from handgrad.models.recurrent.layer import RecurrentLayer


def tanh_step(a_h: Tensor) -> Tensor:
    h = tanh(a_h)
    return h


def tanh_step_backward(dh: Tensor, h: Tensor) -> Tensor:
    da_h = dh * (1 - h**2)
    return da_h


def relu_step(a_h: Tensor) -> Tensor:
    h = relu(a_h)
    return h


def relu_step_backward(dh: Tensor, h: Tensor) -> Tensor:
    da_h = where(h <= 0, 0, dh)
    return da_h


def identity_step(a_h: Tensor) -> Tensor:
    h = a_h  # a linear network, in which W_hh alone decides the gradient's fate
    return h


def identity_step_backward(dh: Tensor) -> Tensor:
    da_h = dh
    return da_h


NONLINEARITIES = {
    "tanh": Equations(tanh_step, tanh_step_backward, gates=("h",), returns=("h",)),
    "relu": Equations(relu_step, relu_step_backward, gates=("h",), returns=("h",)),
    "identity": Equations(identity_step, identity_step_backward, gates=("h",), returns=("h",)),
}


class RNN(RecurrentLayer, nn.RNN):
    """Equal to `torch.nn.RNN`, with "identity" as a third nonlinearity."""

    equations = NONLINEARITIES["tanh"]
    twin = nn.RNN

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity
        self.mode = f"RNN_{nonlinearity.upper()}"
        if nonlinearity != "tanh":  # the default leaves a subclass its own equations
            self.equations = choose("nonlinearity", nonlinearity, NONLINEARITIES)


class RNNCell(RecurrentCell, nn.RNNCell):
    """Equal to `torch.nn.RNNCell`, with "identity" as a third nonlinearity."""

    equations = NONLINEARITIES["tanh"]
    twin = nn.RNNCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, *args, **kwargs)
        self.nonlinearity = nonlinearity
        if nonlinearity != "tanh":
            self.equations = choose("nonlinearity", nonlinearity, NONLINEARITIES)
