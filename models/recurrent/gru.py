"""The gated recurrent unit: one state, and one gate that trades old content against new.

a_r and a_z are W [h_prev, x] + b, each with its own weights. The candidate gets the two halves
apart, ax_n = W_in x + b_in and ah_n = W_hn h_prev + b_hn, because r scales only the second: as in
torch.nn, *after* the product. Every tensor below is (batch, hidden), and `dv` means ∂L/∂v.
"""

from torch import Tensor, nn, sigmoid, tanh

from handgrad.models.recurrent.cell import RecurrentCell
from handgrad.models.recurrent.equations import Equations
from handgrad.models.recurrent.layer import RecurrentLayer


def step(
    a_r: Tensor, a_z: Tensor, ax_n: Tensor, ah_n: Tensor, h_prev: Tensor
) -> tuple[Tensor, ...]:
    r = sigmoid(a_r)  # reset gate: how much of the past the candidate sees
    z = sigmoid(a_z)  # update gate: how much to keep
    n = tanh(ax_n + r * ah_n)  # candidate: what to write
    h = (1 - z) * n + z * h_prev
    return r, z, n, h


def step_backward(
    dh: Tensor, r: Tensor, z: Tensor, n: Tensor, ah_n: Tensor, h_prev: Tensor
) -> tuple[Tensor, ...]:
    # h = (1 - z) * n + z * h_prev
    dn = dh * (1 - z)
    dz = dh * (h_prev - n)
    dh_prev = dh * z  # the direct path; the driver adds the one through W_hh
    # n = tanh(ax_n + r * ah_n)
    dax_n = dn * (1 - n**2)
    dr = dax_n * ah_n
    dah_n = dax_n * r
    # the gates, with σ′ = σ (1 − σ)
    da_r = dr * r * (1 - r)
    da_z = dz * z * (1 - z)
    return da_r, da_z, dax_n, dah_n, dh_prev


EQUATIONS = Equations(
    step,
    step_backward,
    gates=("r", "z", "n"),
    separate=("n",),
    returns=("r", "z", "n", "h"),
    forget_gate="z",
)


class GRU(RecurrentLayer, nn.GRU):
    """Equal to `torch.nn.GRU`."""

    equations = EQUATIONS
    twin = nn.GRU


class GRUCell(RecurrentCell, nn.GRUCell):
    """Equal to `torch.nn.GRUCell`."""

    equations = EQUATIONS
    twin = nn.GRUCell
