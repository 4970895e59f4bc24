"""Backpropagation through time is a product of Jacobians"""

from functools import reduce
from typing import Annotated, Literal

import torch

from handgrad.lessons.page import Page, Seed
from handgrad.models import RNN, orthogonal_, trace


def explain(
    page: Page,
    nonlinearity: Literal["tanh", "identity"] = "tanh",
    radii: tuple[Annotated[float, 0.1, 5], ...] = (0.5, 1, 1.5, 3),
    steps: Annotated[int, 2, 200] = 100,
    hidden: Annotated[int, 1, 256] = 64,
    seed: Seed = 0,
) -> None:
    page.say(
        "With hₜ = g(zₜ) and zₜ = W_H hₜ₋₁ + xₜ, the chain rule gives ∂hₜ/∂h₀ = ∏ "
        "diag(g′(zₖ)) W_H, for "
        "k from t down to 1. W_H is an orthogonal matrix times ρ, its spectral radius. "
        "Without g, the "
        "gradient goes as ρᵗ. tanh has g′ ≤ 1, so ρ < 1 forces it to vanish, while ρ > 1 need not "
        "make it explode. How large a ρ it takes depends on the inputs, since large ones make g′ "
        "small. Here every unit's input is standard normal. ∂L/∂W_H sums δₜ hₜ₋₁ᵀ over all steps. "
        "The errors are against autograd."
    )
    (axes,) = page.panels(1, size=(6.4, 3.8))
    x = torch.randn(steps, 1, hidden, dtype=torch.float64)
    h0, direction = x.new_zeros(1, 1, hidden, requires_grad=True), torch.randn_like(x[0, 0])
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
        product = reduce(torch.matmul, (slope[:, None] * W_H for slope in slopes.flip(0)))
        dh = traced["l0"].grads["h"][:, 0]
        summed = (slopes * dh).T @ torch.cat([h0[0], h[:-1]])
        errors = (
            (ours - theirs).abs().max() / theirs.abs().max()
            for ours, theirs in ((direction @ product, dh0), (summed, dW_H))
        )
        rows.append((rho, rho**steps, dh0.norm() / direction.norm(), *errors))
        axes.plot((dh.norm(dim=1).flip(0) / direction.norm()).log10(), label=f"ρ = {rho:g}")
    page.table(["ρ", "ρᵗ", "gradient left at h₀", "product's error", "sum's error"], rows, digits=2)
    axes.set(xlabel="steps before the loss", ylabel="log₁₀ of ‖dL/dh‖'s share", title=nonlinearity)
    axes.legend()
    axes.grid(alpha=0.3)
