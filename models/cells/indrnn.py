"""The independently recurrent network: each unit sees its own past, and no other unit's.

Li, Li, Cook, Zhu and Gao (2018), "Independently Recurrent Neural Network (IndRNN): Building A
Longer and Deeper RNN", arXiv:1803.04831.
"""

import torch
from torch import Tensor, nn


class IndRNNCell(nn.Module):
    """Over T steps, a unit multiplies its gradient by u to the power T at most.

    So the paper keeps |u| within a `limit`, such as the T-th root of 2. The weights u start
    spread evenly up to that limit, which gives the units memories of all lengths.
    """

    def __init__(self, input_size: int, hidden_size: int, limit: float = 1.0) -> None:
        super().__init__()
        self.hidden_size, self.limit = hidden_size, limit
        self.W = nn.Linear(input_size, hidden_size)
        self.u = nn.Parameter(torch.empty(hidden_size))
        nn.init.uniform_(self.u, 0, limit)
        nn.init.zeros_(self.W.bias)

    def init_state(self, x: Tensor) -> Tensor:
        return x.new_zeros(len(x), self.hidden_size)

    def forward(self, x: Tensor, h_prev: Tensor) -> Tensor:
        u = self.u.clamp(-self.limit, self.limit)  # the paper clips after each update
        h = torch.relu(self.W(x) + u * h_prev)
        return h
