"""One step of backpropagation in full, with Matt Mazur's numbers"""

from typing import Annotated

import torch
from torch import Tensor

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
        "This lesson follows one step of training in a network with two inputs, two hidden units "
        "and two outputs. The default numbers are those of “A Step by Step Backpropagation "
        "Example” (mattmazur.com). As in that example, each layer has a single bias, which is "
        "held fixed."
    )
    page.say(
        "The forward pass comes first. Each layer multiplies its input by its weights W and adds "
        "its bias b, which gives z. It then applies the sigmoid σ. A raised 1 or 2 on W, b, z, a "
        "or δ is the layer's number, not a power. x is the input, a¹ is the hidden layer's "
        "output, and y is the network's output."
    )
    z1, _ = linear(a0, W_1, b1)
    a1, _ = sigmoid(z1)
    z2, _ = linear(a1, W_2, b2)
    y, _ = sigmoid(z2)
    page.show("z¹ = W¹x + b¹", z1)
    page.show("a¹ = σ(z¹)", a1)
    page.show("z² = W²a¹ + b²", z2)
    page.show("y = σ(z²)", y)
    page.show("loss = ½ Σ (y − target)²", ((y - t) ** 2).sum() / 2)

    page.say(
        "The backward pass finds δ = ∂loss/∂z for each layer, starting from the last. A layer's δ "
        "gives both the gradient of its weights and the δ of the layer before it. The factors y "
        "(1 − y) and a¹ (1 − a¹) are the sigmoid's derivative. The sign ⊙ multiplies element by "
        "element, and ᵀ transposes."
    )
    (delta2,) = sigmoid_backward(y - t, y)
    da1, dW2, _ = linear_backward(delta2, a1, W_2)
    (delta1,) = sigmoid_backward(da1, a1)
    _, dW1, _ = linear_backward(delta1, a0, W_1)
    page.show("δ² = (y − target) ⊙ y (1 − y)", delta2)
    page.show("∂loss/∂W² = δ² a¹ᵀ", dW2)
    page.show("δ¹ = a¹ (1 − a¹) ⊙ W²ᵀδ²", delta1)
    page.show("∂loss/∂W¹ = δ¹ xᵀ", dW1)

    page.say(
        "Gradient descent then subtracts the gradient, times the learning rate, from each weight. "
        "Some texts call −δ the residual, and state the same rule as: a weight grows by input × "
        "residual × rate. An L2 penalty adds (λ/2)‖W‖² to the loss, and so adds λW to the "
        "gradient. Here λ is the input `decay`. The penalty never applies to biases."
    )
    page.show("residual = −δ²", -delta2)
    new_W1 = page.show("new W¹ = W¹ − rate (∂loss/∂W¹ + λW¹)", W_1 - rate * (dW1 + decay * W_1))
    new_W2 = page.show("new W² = W² − rate (∂loss/∂W² + λW²)", W_2 - rate * (dW2 + decay * W_2))

    page.say("A second forward pass, with the new weights, shows what the step did to the loss.")
    new_z1, _ = linear(a0, new_W1, b1)
    new_a1, _ = sigmoid(new_z1)
    new_z2, _ = linear(new_a1, new_W2, b2)
    new_y, _ = sigmoid(new_z2)
    page.show("new loss", ((new_y - t) ** 2).sum() / 2)

    layers = [("x", a0, None), ("a¹", a1, delta1), ("y", y, delta2)]
    draw_network(page, layers, weights=[(W_1, new_W1), (W_2, new_W2)])


def draw_network(
    page: Page,
    layers: list[tuple[str, Tensor, Tensor | None]],
    weights: list[tuple[Tensor, Tensor]],
) -> None:
    """Each layer is a name, its values and its δ. Each pair of weights is the old and the new."""
    (axes,) = page.panels(1, size=(8.8, 3.6))
    box = {"boxstyle": "round", "fc": "aliceblue"}
    for column, (name, values, deltas) in enumerate(layers):
        for unit in range(2):
            text = f"{name} = {values[unit]:.4f}"
            if deltas is not None:
                text += f"\nδ = {deltas[unit]:.4f}"
            axes.text(column, -unit, text, ha="center", va="center", bbox=box)
    for column, (old, new) in enumerate(weights):
        for end, start in ((0, 0), (0, 1), (1, 0), (1, 1)):
            axes.plot([column, column + 1], [-start, -end], color="0.7")
            # The two diagonals cross in the middle, so their labels stand before it.
            along = 0.5 if start == end else 0.3
            place = column + along, -start + along * (start - end)
            text = f"{old[end, start]:.3g} → {new[end, start]:.4f}"
            axes.text(*place, text, ha="center", size=8, backgroundcolor="white")
    axes.set(xlim=(-0.25, 2.25), ylim=(-1.25, 0.25))
    axes.set(title="Values, δ, and each weight before and after")
    axes.set_axis_off()
