"""The sLSTM: an LSTM with an exponential input gate, so that one step can outweigh all before it.

Beck et al. (2024), "xLSTM: Extended Long Short-Term Memory", arXiv:2405.04517.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

State = tuple[Tensor, Tensor, Tensor, Tensor]


class SLSTMCell(nn.Module):
    """The units form `heads` groups, and each unit sees the h of its own group only.

    As in the paper, the forget gates start open, with biases spread evenly from 3 to 6.
    """

    def __init__(self, input_size: int, hidden_size: int, heads: int = 4) -> None:
        super().__init__()
        if heads < 1 or hidden_size % heads:
            raise ValueError(f"{hidden_size} units cannot be divided among {heads} heads")
        self.hidden_size, self.heads = hidden_size, heads
        head_size = hidden_size // heads
        self.W = nn.Linear(input_size, 4 * hidden_size)
        # For each gate and head, one block of a block-diagonal matrix.
        self.R = nn.Parameter(torch.zeros(4, heads, head_size, head_size))
        with torch.no_grad():
            b_z, b_i, b_f, b_o = self.W.bias.chunk(4)
            b_z.zero_()
            b_i.normal_(std=0.1)
            b_f.copy_(torch.linspace(3, 6, hidden_size))
            b_o.zero_()

    def init_state(self, x: Tensor) -> State:
        zeros = x.new_zeros(len(x), self.hidden_size)
        # The memory is empty, and m, the logarithm of its weight, stands for −∞. So n ≥ 1 later on.
        return zeros, zeros, zeros, torch.full_like(zeros, -1e4)

    def forward(self, x: Tensor, state: State) -> State:
        h_prev, c_prev, n_prev, m_prev = state
        by_head = h_prev.unflatten(1, (self.heads, -1))  # (batch, head, unit)
        from_h = torch.einsum("bhu,ghvu->bghv", by_head, self.R)  # (batch, gate, head, unit)
        a_z, a_i, a_f, a_o = (self.W(x) + from_h.flatten(1)).chunk(4, dim=1)
        z = torch.tanh(a_z)  # candidate
        o = torch.sigmoid(a_o)  # output gate
        log_f = logsigmoid(a_f)
        # exp(a_i) could overflow. So c and n are both kept divided by exp(m), which cancels in h.
        m = torch.maximum(log_f + m_prev, a_i)
        i = torch.exp(a_i - m)  # input gate
        f = torch.exp(log_f + m_prev - m)  # forget gate
        c = f * c_prev + i * z
        n = f * n_prev + i  # the total weight of all that c holds
        h = o * c / n
        return h, c, n, m
