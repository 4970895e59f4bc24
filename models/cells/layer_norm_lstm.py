"""An LSTM that normalises its two products and its cell state, over the units of each example.

Ba, Kiros and Hinton (2016), "Layer Normalization", arXiv:1607.06450.
"""

import torch
from torch import Tensor, nn


class LayerNormLSTMCell(nn.Module):
    """Every gain starts at 1 and every bias at 0, as in the paper.

    Normalising W x removes the length of x. So of an input with one feature, only the sign is left.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.W = nn.Linear(input_size, 4 * hidden_size, bias=False)
        self.U = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        # The paper adds three biases to the gates. One does the same work.
        self.b = nn.Parameter(torch.zeros(4 * hidden_size))
        self.norm_x = nn.LayerNorm(4 * hidden_size, bias=False)
        self.norm_h = nn.LayerNorm(4 * hidden_size, bias=False)
        self.norm_c = nn.LayerNorm(hidden_size)

    def init_state(self, x: Tensor) -> tuple[Tensor, Tensor]:
        zeros = x.new_zeros(len(x), self.hidden_size)
        return zeros, zeros

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h_prev, c_prev = state
        a = self.norm_x(self.W(x)) + self.norm_h(self.U(h_prev)) + self.b
        a_f, a_i, a_o, a_g = a.chunk(4, dim=1)
        f = torch.sigmoid(a_f)  # forget gate
        i = torch.sigmoid(a_i)  # input gate
        o = torch.sigmoid(a_o)  # output gate
        g = torch.tanh(a_g)  # candidate
        c = f * c_prev + i * g
        h = o * torch.tanh(self.norm_c(c))
        return h, c
