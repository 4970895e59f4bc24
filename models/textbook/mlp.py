"""A multilayer perceptron (MLP), from its weights to its last gradient.

Layer k turns the activations a of the layer before it into new ones. The last layer stops at z:

    z_k = W_k a_k + b_k        a_(k+1) = sigmoid(z_k)        where a_0 is the input x

Training lowers the cost J = loss + λ · penalty. The L2 penalty, ½ Σ W², keeps the weights small.
Backpropagation finds δ_k = ∂J/∂z_k for the last layer, and from each δ the one before it.

Below, `dv` means ∂J/∂v, and has the shape of v. `@` is the matrix product and `*` multiplies
element by element. Each example is one row, so the W a of the textbooks is written `a @ W.T`.

Train it with `handgrad train model=textbook_mlp`. Check it with `handgrad compare textbook_mlp`.
"""

import torch
from torch import Tensor, nn, sigmoid
from torch.autograd.function import once_differentiable


class MLP(nn.Module):
    def __init__(self, sizes: list[int]) -> None:
        """`sizes` runs from the input to the output, as in [784, 16, 16, 10]."""
        super().__init__()
        self.W = nn.ParameterList()
        self.b = nn.ParameterList()
        for k in range(len(sizes) - 1):
            inputs, outputs = sizes[k], sizes[k + 1]
            # Random weights make the units differ, and this scale keeps z near the size of a.
            self.W.append(torch.randn(outputs, inputs) / inputs**0.5)
            self.b.append(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        """From x (batch, input) to a score for each class (batch, output)."""
        scores, _ = Layers.apply(x, *self.W, *self.b)
        return scores

    def cost(self, x: Tensor, y: Tensor, lambda_: float) -> Tensor:
        """J for examples x whose right classes are y (batch,). Call `backward()` on it."""
        scores, penalty = Layers.apply(x, *self.W, *self.b)
        return CrossEntropy.apply(scores, y) + lambda_ * penalty


class Layers(torch.autograd.Function):
    """`apply` runs this `forward`. Later, `J.backward()` runs this `backward`, so PyTorch works
    out none of these gradients itself. `ctx` carries values from the one to the other.
    """

    @staticmethod
    def forward(ctx, x: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        depth = len(parameters) // 2
        W, b = parameters[:depth], parameters[depth:]
        a = [x]  # a[k] is the input of layer k
        penalty = x.new_zeros(())
        for k in range(depth):
            z = a[k] @ W[k].T + b[k]  # (batch, outputs of layer k)
            if k < depth - 1:
                a.append(sigmoid(z))
            penalty += (W[k] ** 2).sum() / 2  # the biases are not penalised
        ctx.save_for_backward(*W)
        ctx.a = a
        return z, penalty

    @staticmethod
    @once_differentiable  # we give first derivatives only, so asking for second ones is an error
    def backward(ctx, delta: Tensor, lambda_: Tensor) -> tuple[Tensor, ...]:
        """Takes a gradient for each result of `forward`, and returns one for each argument.

        ∂J/∂z of the last layer is that layer's δ. And ∂J/∂penalty is λ, or 0 if J has no penalty.
        """
        W, a = ctx.saved_tensors, ctx.a
        dW: list[Tensor] = []
        db: list[Tensor] = []
        for k in reversed(range(len(W))):
            # z = a[k] @ W[k].T + b[k], and the derivative of ½ W² is W. All examples add up.
            dW.insert(0, delta.T @ a[k] + lambda_ * W[k])  # (outputs, batch) @ (batch, inputs)
            db.insert(0, delta.sum(dim=0))
            da = delta @ W[k]  # (batch, inputs of layer k)

            # The δ recursion: a[k] = sigmoid(z of the layer before), and sigmoid′ = a * (1 − a).
            # That slope is at most 0.25, so δ tends to vanish on its way through many layers.
            if k > 0:
                delta = da * a[k] * (1 - a[k])
        dx = da  # a[0] is x
        return dx, *dW, *db


class CrossEntropy(torch.autograd.Function):
    """The loss: minus the logarithm of the probability that the right class gets, on average."""

    @staticmethod
    def forward(ctx, z: Tensor, y: Tensor) -> Tensor:
        log_p = z - z.logsumexp(dim=1, keepdim=True)  # p = softmax(z) = e^z / Σ e^z
        target = nn.functional.one_hot(y, z.shape[1])  # 1 for the right class, and 0 for the rest
        ctx.save_for_backward(log_p.exp(), target)
        return -(target * log_p).sum() / len(y)

    @staticmethod
    @once_differentiable
    def backward(ctx, d_loss: Tensor) -> tuple[Tensor, None]:
        p, target = ctx.saved_tensors  # (batch, classes)
        delta = d_loss * (p - target) / len(p)  # what the network said, minus the truth
        return delta, None  # the classes y are given, so they have no gradient
