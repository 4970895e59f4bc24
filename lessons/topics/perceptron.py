"""A perceptron learns AND and OR; XOR takes a hidden layer"""

from typing import Annotated

import torch
from torch import Tensor, nn

from handgrad.lessons.fitting import fit
from handgrad.lessons.page import Page, Seed
from handgrad.models import MLP
from handgrad.models.layers import Linear, MSELoss

X = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]])
TARGETS = {"AND": [0.0, 0, 0, 1], "OR": [0.0, 1, 1, 1], "XOR": [0.0, 1, 1, 0]}


def fires(model: nn.Module, x: Tensor) -> Tensor:
    """1 where the model's output is above zero, else 0. The bias acts as minus the threshold."""
    return (model(x) > 0).float()[..., 0]


@torch.no_grad()
def perceptron(y: Tensor, epochs: int) -> Linear:
    neuron = Linear(2, 1)
    w, b = neuron.parameters()
    for _ in range(epochs):
        for x, target in zip(X, y, strict=True):
            error = target - fires(neuron, x)
            w.add_(error * x)
            b.add_(error)
    return neuron


def explain(
    page: Page,
    epochs: Annotated[int, 1, 10_000] = 50,
    hidden: Annotated[int, 1, 1000] = 8,
    seed: Seed = 0,
) -> None:
    page.say(
        "A perceptron is a single neuron with inputs xᵢ, weights wᵢ and a bias b. It fires, which "
        "means that its output is 1, when Σ wᵢxᵢ + b > 0. Otherwise its output is 0. It learns by "
        "Rosenblatt's rule, which corrects the weights and the bias after each example:"
    )
    page.formula("w ← w + (target − output) x")
    page.formula("b ← b + (target − output)")
    page.say(
        "This lesson trains a perceptron on each of AND, OR and XOR, and then a network with a "
        "hidden layer on XOR. The table gives the outputs for the four pairs of inputs, and how "
        "many of the four are right."
    )
    cases: dict[str, tuple[nn.Module, Tensor]] = {}
    for name, targets in TARGETS.items():
        y = torch.tensor(targets)
        cases[f"{name}, perceptron"] = perceptron(y, epochs), y
    xor = torch.tensor(TARGETS["XOR"])
    signs = 2 * xor - 1  # the targets as −1 and 1, on either side of the threshold
    mlp = MLP(2, [hidden], 1, activation="tanh", engine="manual")
    fit(mlp, lambda: MSELoss(engine="manual")(mlp(X)[:, 0], signs), steps=300, lr=0.1)
    cases["XOR, hidden layer"] = mlp, xor

    rows = []
    for name, (model, y) in cases.items():
        outputs = fires(model, X)
        rows.append((name, y, outputs, (outputs == y).sum()))
    page.table(["", "targets for 00 01 10 11", "outputs", "right"], rows)
    page.say(
        "The border between the inputs for which a perceptron fires and the rest is one straight "
        "line. A line is enough for AND and for OR, but no line separates the two classes of XOR. "
        "A hidden layer, trained by backpropagation, draws several lines and combines them."
    )

    side = torch.linspace(-0.5, 1.5, 200)
    plane = torch.cartesian_prod(side, side)
    extent = (-0.5, 1.5, -0.5, 1.5)
    x1, x2 = X.T.numpy()
    panels = page.panels(4, size=(2.8, 2.9))
    for axes, (name, (model, y)) in zip(panels, cases.items(), strict=True):
        region = fires(model, plane).view(200, 200).T.numpy()
        axes.imshow(region, origin="lower", extent=extent, cmap="Blues", vmin=0, vmax=3)
        axes.scatter(x1, x2, c=y.numpy(), cmap="Blues", edgecolors="black", s=120)
        axes.set(title=name, xlabel="x₁ (shaded: it fires)", xticks=[0, 1], yticks=[0, 1])
