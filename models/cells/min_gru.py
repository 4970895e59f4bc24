"""The minimal GRU: its gate and its candidate depend on the input alone.

Feng, Tung, Ahmed, Bengio and Hajimirsadeghi (2024), "Were RNNs All We Needed?", arXiv:2410.01201.
"""

import torch
from torch import Tensor, nn


class MinGRUCell(nn.Module):
    """This is the paper's sequential form, with its plain linear layers as torch starts them."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.W_z = nn.Linear(input_size, hidden_size)
        self.W_h = nn.Linear(input_size, hidden_size)

    def init_state(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.hidden_size)

    def forward(self, x: Tensor, h_prev: Tensor) -> Tensor:
        z = torch.sigmoid(self.W_z(x))  # update gate
        candidate = self.W_h(x)
        h = (1 - z) * h_prev + z * candidate
        return h
