"""Long expressive memory: two coupled states, in which each unit chooses its own time steps.

Rusch, Mishra, Erichson and Mahoney (2022), "Long Expressive Memory for Sequence Modeling",
arXiv:2110.04744.
"""

import torch
from torch import Tensor, nn


class LEMCell(nn.Module):
    """`dt` is the longest time step. The paper lowers it for longer sequences.

    As in the paper, all weights and biases start uniform within ±1/√hidden_size.
    """

    def __init__(self, input_size: int, hidden_size: int, dt: float = 1.0) -> None:
        super().__init__()
        self.hidden_size, self.dt = hidden_size, dt
        self.V_1 = nn.Linear(input_size, hidden_size)
        self.V_2 = nn.Linear(input_size, hidden_size)
        self.V_z = nn.Linear(input_size, hidden_size)
        self.V_y = nn.Linear(input_size, hidden_size)
        self.W_1 = nn.Linear(hidden_size, hidden_size, bias=False)
        self.W_2 = nn.Linear(hidden_size, hidden_size, bias=False)
        self.W_z = nn.Linear(hidden_size, hidden_size, bias=False)
        self.W_y = nn.Linear(hidden_size, hidden_size, bias=False)
        bound = hidden_size**-0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def init_state(self, x: Tensor) -> tuple[Tensor, Tensor]:
        zeros = x.new_zeros(len(x), self.hidden_size)
        return zeros, zeros

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        y_prev, z_prev = state
        gate_z = torch.sigmoid(self.W_1(y_prev) + self.V_1(x))
        gate_y = torch.sigmoid(self.W_2(y_prev) + self.V_2(x))
        dt_z = self.dt * gate_z
        dt_y = self.dt * gate_y
        candidate_z = torch.tanh(self.W_z(y_prev) + self.V_z(x))
        z = (1 - dt_z) * z_prev + dt_z * candidate_z
        candidate_y = torch.tanh(self.W_y(z) + self.V_y(x))
        y = (1 - dt_y) * y_prev + dt_y * candidate_y
        return y, z
