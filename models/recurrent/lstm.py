"""Long short-term memory. Gates decide what a slowly changing cell state c keeps and shows.

Each gate's pre-activation is a_f = W_f [h_prev, x] + b_f, and likewise for i, g and o;
`lstm.gate_matrix("f")` is that W_f. Every tensor below is (batch, hidden), and `dv` means ∂L/∂v.
"""

from torch import Tensor, nn, sigmoid, tanh

from handgrad.models.recurrent.cell import RecurrentCell
from handgrad.models.recurrent.equations import Equations
from handgrad.models.recurrent.layer import RecurrentLayer


def step(a_i: Tensor, a_f: Tensor, a_g: Tensor, a_o: Tensor, c_prev: Tensor) -> tuple[Tensor, ...]:
    i = sigmoid(a_i)  # input gate: how much to write
    f = sigmoid(a_f)  # forget gate: how much to keep
    g = tanh(a_g)  # candidate: what to write
    o = sigmoid(a_o)  # output gate: how much to show
    c = f * c_prev + i * g
    h = o * tanh(c)
    return i, f, g, o, c, h


def step_backward(
    dh: Tensor, dc: Tensor, i: Tensor, f: Tensor, g: Tensor, o: Tensor, c: Tensor, c_prev: Tensor
) -> tuple[Tensor, ...]:
    # h = o * tanh(c)
    do = dh * tanh(c)
    dc = dc + dh * o * (1 - tanh(c) ** 2)  # from the next step, and through this step's h
    # c = f * c_prev + i * g
    df = dc * c_prev
    dc_prev = dc * f  # no matrix and no squashing: while f ≈ 1, the gradient survives
    di = dc * g
    dg = dc * i
    # the gates, with σ′ = σ (1 − σ) and tanh′ = 1 − tanh²
    da_i = di * i * (1 - i)
    da_f = df * f * (1 - f)
    da_g = dg * (1 - g**2)
    da_o = do * o * (1 - o)
    return da_i, da_f, da_g, da_o, dc_prev


EQUATIONS = Equations(
    step,
    step_backward,
    gates=("i", "f", "g", "o"),
    states=("h", "c"),
    returns=("i", "f", "g", "o", "c", "h"),
    forget_gate="f",
    input_gate="i",
)


class LSTM(RecurrentLayer, nn.LSTM):
    """Equal to `torch.nn.LSTM`."""

    equations = EQUATIONS
    twin = nn.LSTM


class LSTMCell(RecurrentCell, nn.LSTMCell):
    """Equal to `torch.nn.LSTMCell`."""

    equations = EQUATIONS
    twin = nn.LSTMCell
