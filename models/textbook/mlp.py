"""A multilayer perceptron (MLP), from its weights to its last gradient.

Layer k turns the activations a of the layer before it into new ones. The last layer stops at z:

    z_k = W_k a_k + b_k        a_(k+1) = sigmoid(z_k)        where a_0 is the input x

That last z has a score for each class, and the loss says how wrong the scores are. Training lowers
the cost J = loss + λ · penalty, where the L2 penalty, ½ Σ W², keeps the weights small.
Backpropagation finds δ_k = ∂J/∂z_k for the last layer, and from each δ the one before it.

Below, `dv` means ∂J/∂v, and has the shape of v. `@` is the matrix product and `*` multiplies
element by element. A batch holds one example in each row, so W a is written `a @ W.T`.

Train it with `handgrad train model=textbook_mlp`. Check it with `handgrad compare textbook_mlp`.
The command trains `forward` under a loss of its own; `cost` is for a training loop that you write.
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
            # Equal rows would learn the same, so W is random. This scale keeps z the size of a.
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

        The results were z and the penalty. ∂J/∂z is the last layer's δ. And ∂J/∂penalty is λ,
        because J = loss + λ · penalty. If J has no penalty in it, that gradient is 0.
        """
        W, a = ctx.saved_tensors, ctx.a
        dW: list[Tensor] = []
        db: list[Tensor] = []
        for k in reversed(range(len(W))):
            # For one example, z_i = Σ_j W_ij a_j + b_i. So ∂J/∂W_ij = δ_i a_j and ∂J/∂b_i = δ_i,
            # and ∂J/∂a_j = Σ_i δ_i W_ij. The gradients of W and b are summed over the examples,
            # and the penalty adds λ times the derivative of ½ W², which is W.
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
    """The softmax, p = e^z / Σ e^z, turns the scores into probabilities.

    An example's loss is −log p_y = log Σ e^z − z_y, where y is its right class. The derivative of
    the first term is p, and that of the second is 1 for class y and 0 for the rest.
    """

    @staticmethod
    def forward(ctx, z: Tensor, y: Tensor) -> Tensor:
        log_p = z - z.logsumexp(dim=1, keepdim=True)  # logsumexp is log Σ e^z
        target = nn.functional.one_hot(y, z.shape[1])  # 1 for the right class, and 0 for the rest
        ctx.save_for_backward(log_p.exp(), target)
        return -(target * log_p).sum() / len(y)  # the mean over the batch

    @staticmethod
    @once_differentiable
    def backward(ctx, d_loss: Tensor) -> tuple[Tensor, None]:
        p, target = ctx.saved_tensors  # (batch, classes)
        delta = d_loss * (p - target) / len(p)  # d_loss is ∂J/∂loss, which is 1
        return delta, None  # the classes y are given, so they have no gradient
