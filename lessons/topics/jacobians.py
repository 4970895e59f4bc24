"""Backpropagation through time is a product of Jacobians"""

from functools import reduce
from typing import Annotated, Literal

import torch
from torch import Tensor

from handgrad.lessons.page import Page, Seed
from handgrad.models import RNN, orthogonal_, trace


def relative_error(found: Tensor, right: Tensor) -> Tensor:
    return (found - right).abs().max() / right.abs().max()


def explain(
    page: Page,
    nonlinearity: Literal["tanh", "identity"] = "tanh",
    radii: tuple[Annotated[float, 0.1, 5], ...] = (0.5, 1, 1.5, 3),
    steps: Annotated[int, 2, 200] = 100,
    hidden: Annotated[int, 1, 256] = 64,
    seed: Seed = 0,
) -> None:
    page.say(
        "This lesson measures how much of a gradient is left after it has gone back through many "
        "steps of an RNN. At step t, the RNN multiplies its last state by the matrix W_H, adds "
        "the input xₜ, and applies the activation g:"
    )
    page.formula("zₜ = W_H hₜ₋₁ + xₜ")
    page.formula("hₜ = g(zₜ)")
    page.say(
        "The Jacobian of step k is the matrix of the derivatives of hₖ with respect to hₖ₋₁. It "
        "is diag(g′(zₖ)) W_H, where diag puts the activation's slopes g′ on a diagonal. By the "
        "chain rule, going back through many steps multiplies their Jacobians. Every step uses "
        "W_H, so the gradient of the loss L with respect to W_H is a sum, in which δₜ is ∂L/∂zₜ:"
    )
    page.formula("∂hₜ/∂h₀ = ∏ diag(g′(zₖ)) W_H, for k from t down to 1")
    page.formula("∂L/∂W_H = Σ δₜ hₜ₋₁ᵀ, over all steps")
    page.say(
        "Here W_H is an orthogonal matrix times a number ρ, its spectral radius, so it multiplies "
        "the length of every vector by ρ. Every unit's input is drawn from the standard normal "
        f"distribution. For each ρ, the table gives ρᵗ for t = {steps} steps, and the size of the "
        "gradient at h₀ as a share of its size at the last step. The last two columns check the "
        "product and the sum above against autograd, as relative errors."
    )
    (axes,) = page.panels(1, size=(6.4, 3.8))
    x = torch.randn(steps, 1, hidden, dtype=torch.float64)
    h0 = x.new_zeros(1, 1, hidden, requires_grad=True)
    direction = torch.randn_like(x[0, 0])  # the loss is the last h times this vector
    rows = []
    for rho in radii:
        rnn = RNN(hidden, hidden, nonlinearity=nonlinearity, bias=False, engine="autograd").double()
        orthogonal_(rnn, gain=rho)
        W_I, W_H = rnn.parameters()
        torch.nn.init.eye_(W_I)
        with trace(rnn) as traced:
            h = rnn(x, h0)[0][:, 0]
            dh0, dW_H = torch.autograd.grad(h[-1] @ direction, (h0, W_H))
        slopes = 1 - h**2 if nonlinearity == "tanh" else torch.ones_like(h)  # g′(zₖ)
        jacobians = (slope[:, None] * W_H for slope in slopes.flip(0))
        product = reduce(torch.matmul, jacobians)
        dh = traced["l0"].grads["h"][:, 0]
        deltas = slopes * dh
        h_prev = torch.cat([h0[0], h[:-1]])
        errors = relative_error(direction @ product, dh0), relative_error(deltas.T @ h_prev, dW_H)
        rows.append((rho, rho**steps, dh0.norm() / direction.norm(), *errors))
        axes.plot((dh.norm(dim=1).flip(0) / direction.norm()).log10(), label=f"ρ = {rho:g}")
    page.table(["ρ", "ρᵗ", "gradient left at h₀", "product's error", "sum's error"], rows, digits=2)
    page.say(
        "Without an activation (nonlinearity=identity), the gradient that is left is ρᵗ. The "
        "slope of tanh is at most 1, so it can only make the gradient smaller than that. With "
        "tanh, then, ρ < 1 forces the gradient to vanish, while ρ > 1 need not make it explode. "
        "How large ρ must be for that depends on the inputs, because large inputs make the slopes "
        "small."
    )
    axes.set(xlabel="steps before the loss", ylabel="log₁₀ of ‖dL/dh‖'s share", title=nonlinearity)
    axes.legend()
    axes.grid(alpha=0.3)
