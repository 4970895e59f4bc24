"""The GRU as it was published: the reset gate acts on h before its product with U.

torch.nn's GRU resets after that product, so that one product can serve all three gates.

Cho et al. (2014), "Learning Phrase Representations using RNN Encoder-Decoder for Statistical
Machine Translation", arXiv:1406.1078.
"""

import torch
from torch import Tensor, nn


class TextbookGRUCell(nn.Module):
    """As in the paper, each U starts orthogonal, and each W with a deviation of 0.01."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.W_r = nn.Linear(input_size, hidden_size)
        self.W_z = nn.Linear(input_size, hidden_size)
        self.W_n = nn.Linear(input_size, hidden_size)
        self.U_r = nn.Linear(hidden_size, hidden_size, bias=False)
        self.U_z = nn.Linear(hidden_size, hidden_size, bias=False)
        self.U_n = nn.Linear(hidden_size, hidden_size, bias=False)
        for W in (self.W_r, self.W_z, self.W_n):
            nn.init.normal_(W.weight, std=0.01)
            nn.init.zeros_(W.bias)
        for U in (self.U_r, self.U_z, self.U_n):
            nn.init.orthogonal_(U.weight)

    def init_state(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.hidden_size)

    def forward(self, x: Tensor, h_prev: Tensor) -> Tensor:
        r = torch.sigmoid(self.W_r(x) + self.U_r(h_prev))  # reset gate
        z = torch.sigmoid(self.W_z(x) + self.U_z(h_prev))  # update gate
        n = torch.tanh(self.W_n(x) + self.U_n(r * h_prev))  # candidate
        h = z * h_prev + (1 - z) * n
        return h
