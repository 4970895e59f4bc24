"""A long short-term memory (LSTM), from its weights to its last gradient.

An LSTM reads a sequence x one step at a time, and carries two vectors from each step to the next.
The cell state c is its memory. The hidden state h is the part of that memory that it shows.
Three gates, with values from 0 to 1, decide what c keeps, what is written into c, and what h shows.

The loss L is one number that says how wrong the network is, and `dv` means the gradient ∂L/∂v,
which has the shape of v. `@` is the matrix product and `*` multiplies element by element. A batch
holds several examples, one in each row, so the W v of the textbooks is written `v @ W.T`.

Train it with `handgrad train model=textbook_lstm`. Check it with `handgrad compare textbook_lstm`.
"""

import torch
from torch import Tensor, nn, sigmoid, tanh
from torch.autograd.function import once_differentiable


class LSTM(nn.Module):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        shape = (hidden_size, hidden_size + input_size)  # each matrix reads h and x, side by side
        bound = hidden_size**-0.5  # small weights start the gates on the steep part of their curve
        self.W_f = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.W_i = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.W_g = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.W_o = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.b_f = nn.Parameter(torch.ones(hidden_size))  # f starts near 0.73: it keeps most of c
        self.b_i = nn.Parameter(torch.zeros(hidden_size))
        self.b_g = nn.Parameter(torch.zeros(hidden_size))
        self.b_o = nn.Parameter(torch.zeros(hidden_size))

    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """From x (time, batch, input) and the first (h, c) to each step's h and the last (h, c)."""
        zeros = x.new_zeros(x.shape[1], self.hidden_size)  # (batch, hidden), of x's type
        h, c = (zeros, zeros) if state is None else state
        weights = self.W_f, self.W_i, self.W_g, self.W_o, self.b_f, self.b_i, self.b_g, self.b_o
        outputs, c = ThroughTime.apply(x, h, c, *weights)
        return outputs, (outputs[-1], c)


class ThroughTime(torch.autograd.Function):
    """`apply` runs this `forward`. Later, `loss.backward()` runs this `backward`, so PyTorch works
    out none of these gradients itself. `ctx` carries values from the one to the other.
    """

    @staticmethod
    def forward(ctx, x: Tensor, h: Tensor, c: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
        W_f, W_i, W_g, W_o, b_f, b_i, b_g, b_o = weights
        ctx.save_for_backward(x, *weights)  # the arguments that `backward` needs
        ctx.steps = []  # and each step's own values
        outputs = []
        for t in range(len(x)):
            h_prev, c_prev = h, c  # (batch, hidden), as are f, i, g and o
            u = torch.cat([h_prev, x[t]], dim=1)  # (batch, hidden + input)
            f = sigmoid(u @ W_f.T + b_f)  # forget gate: how much of c_prev to keep
            i = sigmoid(u @ W_i.T + b_i)  # input gate: how much of g to write
            g = tanh(u @ W_g.T + b_g)  # candidate: what to write
            o = sigmoid(u @ W_o.T + b_o)  # output gate: how much of c to show
            c = f * c_prev + i * g
            h = o * tanh(c)
            outputs.append(h)
            ctx.steps.append((u, f, i, g, o, c_prev, tanh(c)))
        return torch.stack(outputs), c  # (time, batch, hidden) and (batch, hidden)

    @staticmethod
    @once_differentiable  # we give first derivatives only, so asking for second ones is an error
    def backward(ctx, d_outputs: Tensor, dc: Tensor) -> tuple[Tensor, ...]:
        """Takes a gradient for each result of `forward`, and returns one for each argument.

        So dc starts as the gradient of the last c, which is zero unless the loss uses that c.
        """
        x, W_f, W_i, W_g, W_o, b_f, b_i, b_g, b_o = ctx.saved_tensors
        dW_f, dW_i, dW_g, dW_o = (torch.zeros_like(W) for W in (W_f, W_i, W_g, W_o))
        db_f, db_i, db_g, db_o = (torch.zeros_like(b) for b in (b_f, b_i, b_g, b_o))
        dx = torch.zeros_like(x)
        dh = torch.zeros_like(dc)  # no step follows the last one, so nothing comes back from there
        hidden_size = len(W_f)

        for t in reversed(range(len(x))):
            u, f, i, g, o, c_prev, tanh_c = ctx.steps[t]

            # This h was used twice, by the next step and as an output, so two gradients add up.
            dh = dh + d_outputs[t]

            # h = o * tanh(c), and tanh′ = 1 − tanh².
            do = dh * tanh_c
            # c was used twice as well, by the next step and by this h.
            dc = dc + dh * o * (1 - tanh_c**2)

            # c = f * c_prev + i * g
            df = dc * c_prev
            di = dc * g
            dg = dc * i
            dc_prev = dc * f

            # Call what goes into each gate z, as in f = sigmoid(z_f) and g = tanh(z_g).
            # The slope of the sigmoid is f * (1 − f), and that of tanh is 1 − g².
            dz_f = df * f * (1 - f)
            dz_i = di * i * (1 - i)
            dz_g = dg * (1 - g**2)
            dz_o = do * o * (1 - o)

            # z_f = u @ W_f.T + b_f, and so on. Every step and every example used the same weights,
            # so their gradients add up. Each term is the gradient of z times the input u.
            dW_f += dz_f.T @ u  # (hidden, batch) @ (batch, hidden + input)
            dW_i += dz_i.T @ u
            dW_g += dz_g.T @ u
            dW_o += dz_o.T @ u
            db_f += dz_f.sum(dim=0)
            db_i += dz_i.sum(dim=0)
            db_g += dz_g.sum(dim=0)
            db_o += dz_o.sum(dim=0)

            # u = [h_prev, x[t]] went into all four z.
            du = dz_f @ W_f + dz_i @ W_i + dz_g @ W_g + dz_o @ W_o
            dh_prev = du[:, :hidden_size]
            dx[t] = du[:, hidden_size:]

            # Compare the two ways back. Along h, the gradient has just been multiplied by slopes,
            # which shrink it, and by weight matrices, which may shrink or enlarge it. Repeated
            # step after step, that makes it vanish or explode. Along c, it has been multiplied by
            # f and by nothing else. The network can learn to raise f to nearly 1 where it must
            # remember, and there the gradient reaches steps far in the past almost unchanged.
            dh, dc = dh_prev, dc_prev

        return dx, dh, dc, dW_f, dW_i, dW_g, dW_o, db_f, db_i, db_g, db_o
