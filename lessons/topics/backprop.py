"""One step of backpropagation in full, with Matt Mazur's numbers"""

from typing import Annotated

import torch

from handgrad.lessons.page import Page, Pair
from handgrad.models.layers.activations import sigmoid, sigmoid_backward
from handgrad.models.layers.linear import linear, linear_backward


def explain(
    page: Page,
    x: Pair = (0.05, 0.10),
    target: Pair = (0.01, 0.99),
    W1: tuple[Pair, Pair] = ((0.15, 0.20), (0.25, 0.30)),
    W2: tuple[Pair, Pair] = ((0.40, 0.45), (0.50, 0.55)),
    biases: Pair = (0.35, 0.60),
    rate: Annotated[float, 0, 1e6] = 0.5,
    decay: Annotated[float, 0, 1e6] = 0,
) -> None:
    a0, t, W_1, W_2, (b1, b2) = (
        torch.tensor(v, dtype=torch.float64) for v in (x, target, W1, W2, biases)
    )
    page.say(
        "A 2-2-2 sigmoid network. The usual inputs are those of “A Step by Step Backpropagation "
        "Example” (mattmazur.com), where each layer has one bias, held fixed. Forward:"
    )
    z1, _ = linear(a0, W_1, b1)
    a1, _ = sigmoid(z1)
    z2, _ = linear(a1, W_2, b2)
    y, _ = sigmoid(z2)
    for equation, value in {
        "z¹ = W¹x + b¹": z1,
        "a¹ = σ(z¹)": a1,
        "z² = W²a¹ + b²": z2,
        "y = σ(z²)": y,
    }.items():
        page.show(equation, value)
    page.show("loss = ½ Σ (y − target)²", ((y - t) ** 2).sum() / 2)

    page.say("Backward. δ is ∂loss/∂z, and ⊙ multiplies element by element:")
    (delta2,) = sigmoid_backward(y - t, y)
    da1, dW2, _ = linear_backward(delta2, a1, W_2)
    (delta1,) = sigmoid_backward(da1, a1)
    _, dW1, _ = linear_backward(delta1, a0, W_1)
    page.show("δ² = (y − target) ⊙ y (1 − y)", delta2)
    page.show("∂loss/∂W² = δ² a¹ᵀ", dW2)
    page.show("δ¹ = a¹ (1 − a¹) ⊙ W²ᵀδ²", delta1)
    page.show("∂loss/∂W¹ = δ¹ xᵀ", dW1)

    page.say(
        "Descent subtracts the gradient. So with the residual −δ, a weight grows by "
        "input × residual "
        "× rate. An L2 penalty (λ/2)‖W‖² adds λW, where λ is `decay`; biases are never decayed."
    )
    page.show("residual = −δ²", -delta2)
    new_W1 = page.show("new W¹ = W¹ − rate (∂loss/∂W¹ + λW¹)", W_1 - rate * (dW1 + decay * W_1))
    new_W2 = page.show("new W² = W² − rate (∂loss/∂W² + λW²)", W_2 - rate * (dW2 + decay * W_2))
    new_y, _ = sigmoid(linear(sigmoid(linear(a0, new_W1, b1)[0])[0], new_W2, b2)[0])
    page.show("new loss", ((new_y - t) ** 2).sum() / 2)

    (axes,) = page.panels(1, size=(8.8, 3.6))
    layers = [("x", a0, None), ("a¹", a1, delta1), ("y", y, delta2)]
    for column, (name, values, deltas) in enumerate(layers):
        for unit in range(2):
            text = f"{name} = {values[unit]:.4f}" + (
                "" if deltas is None else f"\nδ = {deltas[unit]:.4f}"
            )
            axes.text(
                column,
                -unit,
                text,
                ha="center",
                va="center",
                bbox={"boxstyle": "round", "fc": "aliceblue"},
            )
    for column, (old, new) in enumerate([(W_1, new_W1), (W_2, new_W2)]):
        for end, start in ((0, 0), (0, 1), (1, 0), (1, 1)):
            axes.plot([column, column + 1], [-start, -end], color="0.7")
            along = 0.5 if start == end else 0.3
            text = f"{old[end, start]:.3g} → {new[end, start]:.4f}"
            axes.text(
                column + along,
                -start + along * (start - end),
                text,
                ha="center",
                size=8,
                backgroundcolor="white",
            )
    axes.set(
        xlim=(-0.25, 2.25), ylim=(-1.25, 0.25), title="Values, δ, and each weight before and after"
    )
    axes.set_axis_off()
