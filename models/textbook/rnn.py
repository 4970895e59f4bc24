"""A plain recurrent neural network (RNN), from its weights to its last gradient.

An RNN reads a sequence x one step at a time. All that it remembers is one vector, the hidden
state h, and at every step t it updates h with the same weights, W_H for h and W_I for the input:

    h_t = tanh(W_H h_(t−1) + W_I x_t + b)

Unrolled, this is a deep network with one layer for each step. Backpropagation through time is
ordinary backpropagation through those layers, from the last step to the first.

The loss L is one number that says how wrong the network is, and `dv` means the gradient ∂L/∂v,
which has the shape of v. `@` is the matrix product and `*` multiplies element by element. A batch
holds several examples, one in each row, so the W v of the textbooks is written `v @ W.T`.

Train it with `handgrad train model=textbook_rnn`. Check it with `handgrad compare textbook_rnn`.
"""

import torch
from torch import Tensor, nn, tanh
from torch.autograd.function import once_differentiable


class RNN(nn.Module):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        bound = hidden_size**-0.5  # small weights start z on the steep part of tanh
        self.W_H = nn.Parameter(torch.empty(hidden_size, hidden_size).uniform_(-bound, bound))
        self.W_I = nn.Parameter(torch.empty(hidden_size, input_size).uniform_(-bound, bound))
        self.b = nn.Parameter(torch.zeros(hidden_size))

    def forward(self, x: Tensor, h: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From x (time, batch, input) and the first h to every step's h and the last h."""
        if h is None:
            h = x.new_zeros(x.shape[1], self.hidden_size)  # (batch, hidden)
        outputs = ThroughTime.apply(x, h, self.W_H, self.W_I, self.b)
        return outputs, outputs[-1]


class ThroughTime(torch.autograd.Function):
    """`apply` runs this `forward`. Later, `loss.backward()` runs this `backward`, so PyTorch works
    out none of these gradients itself. `ctx` carries values from the one to the other.
    """

    @staticmethod
    def forward(ctx, x: Tensor, h: Tensor, W_H: Tensor, W_I: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(x, W_H, W_I, b)  # the arguments that `backward` needs
        ctx.steps = []  # and each step's own values
        outputs = []
        for t in range(len(x)):
            h_prev = h  # (batch, hidden)
            z = h_prev @ W_H.T + x[t] @ W_I.T + b  # (batch, hidden)
            h = tanh(z)
            outputs.append(h)
            ctx.steps.append((h_prev, h))
        return torch.stack(outputs)  # (time, batch, hidden)

    @staticmethod
    @once_differentiable  # we give first derivatives only, so asking for second ones is an error
    def backward(ctx, d_outputs: Tensor) -> tuple[Tensor, ...]:
        """Takes the gradient of the result of `forward`, and returns one for each argument."""
        x, W_H, W_I, b = ctx.saved_tensors
        dW_H = torch.zeros_like(W_H)
        dW_I = torch.zeros_like(W_I)
        db = torch.zeros_like(b)
        dx = torch.zeros_like(x)
        dh = torch.zeros_like(d_outputs[-1])  # no step follows the last one

        for t in reversed(range(len(x))):
            h_prev, h = ctx.steps[t]

            # This h was used twice, by the next step and as an output, so two gradients add up.
            dh = dh + d_outputs[t]

            # h = tanh(z), and tanh′ = 1 − tanh².
            dz = dh * (1 - h**2)

            # z = h_prev @ W_H.T + x[t] @ W_I.T + b
            # Every step used the same W_H, so its gradient is a sum over time, with one term for
            # each step: dW_H = Σ_t dz_tᵀ h_(t−1). The product also sums over the examples.
            dW_H += dz.T @ h_prev  # (hidden, batch) @ (batch, hidden)
            dW_I += dz.T @ x[t]  # (hidden, batch) @ (batch, input)
            db += dz.sum(dim=0)
            dx[t] = dz @ W_I
            dh_prev = dz @ W_H

            # One step back has multiplied the gradient by tanh′, which is at most 1, and by W_H.
            # So k steps back multiply it by k such pairs. If a pair shrinks it to 0.9 of its size,
            # 100 steps leave 0.9¹⁰⁰ ≈ 0.00003: the gradient vanishes, and the early steps add
            # almost nothing to the sums above. With 1.1 in place of 0.9 it explodes, to 14,000
            # times its size. The LSTM in lstm.py adds a second way back, with no weights on it.
            dh = dh_prev

        return dx, dh, dW_H, dW_I, db
