"""The peephole LSTM (Gers and Schmidhuber, 2000), whose gates also look at the cell state.

p_i, p_f and p_o hold one learned number for each unit. The rest is as in lstm.py.
"""

from torch import Tensor, sigmoid, tanh

from handgrad.models.recurrent.equations import Equations
from handgrad.models.recurrent.layer import RecurrentLayer


def step(
    a_i: Tensor,
    a_f: Tensor,
    a_g: Tensor,
    a_o: Tensor,
    c_prev: Tensor,
    p_i: Tensor,
    p_f: Tensor,
    p_o: Tensor,
) -> tuple[Tensor, ...]:
    i = sigmoid(a_i + p_i * c_prev)
    f = sigmoid(a_f + p_f * c_prev)
    g = tanh(a_g)
    c = f * c_prev + i * g
    o = sigmoid(a_o + p_o * c)  # the output gate sees the new cell state
    h = o * tanh(c)
    return i, f, g, o, c, h


def step_backward(
    dh: Tensor,
    dc: Tensor,
    i: Tensor,
    f: Tensor,
    g: Tensor,
    o: Tensor,
    c: Tensor,
    c_prev: Tensor,
    p_i: Tensor,
    p_f: Tensor,
    p_o: Tensor,
) -> tuple[Tensor, ...]:
    da_o = dh * tanh(c) * o * (1 - o)
    dc = dc + dh * o * (1 - tanh(c) ** 2) + da_o * p_o
    da_i = dc * g * i * (1 - i)
    da_f = dc * c_prev * f * (1 - f)
    da_g = dc * i * (1 - g**2)
    dc_prev = dc * f + da_i * p_i + da_f * p_f
    dp_i = da_i * c_prev  # the driver sums these three over the batch and over time
    dp_f = da_f * c_prev
    dp_o = da_o * c
    return da_i, da_f, da_g, da_o, dc_prev, dp_i, dp_f, dp_o


class PeepholeLSTM(RecurrentLayer):
    """Takes `torch.nn.LSTM`'s arguments, and has `p_i_l0`, `p_f_l0`, `p_o_l0`, ... as well."""

    equations = Equations(
        step,
        step_backward,
        gates=("i", "f", "g", "o"),
        states=("h", "c"),
        returns=("i", "f", "g", "o", "c", "h"),
        parameters=("p_i", "p_f", "p_o"),
        forget_gate="f",
        input_gate="i",
    )
