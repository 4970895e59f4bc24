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
    return (model(x) > 0).float()[..., 0]  # the bias is minus the threshold


@torch.no_grad()
def perceptron(y: Tensor, epochs: int) -> Linear:
    neuron = Linear(2, 1)
    w, b = neuron.parameters()
    for x, target in list(zip(X, y, strict=True)) * epochs:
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
        "A threshold neuron fires when Σ wᵢxᵢ + b > 0. After each example, Rosenblatt's rule sets "
        "w ← w + (target − output) x, and likewise b. The neuron's border is one "
        "straight line, and "
        "no line parts XOR's two classes. A hidden layer, trained by backpropagation, "
        "draws several."
    )
    cases: dict[str, tuple[nn.Module, Tensor]] = {}
    for name, y in zip(TARGETS, torch.tensor(list(TARGETS.values())), strict=True):
        cases[f"{name}, perceptron"] = perceptron(y, epochs), y
    mlp = MLP(2, [hidden], 1, activation="tanh", engine="manual")
    fit(mlp, lambda: MSELoss(engine="manual")(mlp(X)[:, 0], 2 * y - 1), steps=300, lr=0.1)
    cases["XOR, hidden layer"] = mlp, y
    page.table(
        ["", "targets for 00 01 10 11", "outputs", "right"],
        [(name, y, fires(m, X), (fires(m, X) == y).sum()) for name, (m, y) in cases.items()],
    )
    side = torch.linspace(-0.5, 1.5, 200)
    plane = torch.cartesian_prod(side, side)
    for axes, (name, (model, y)) in zip(
        page.panels(4, size=(2.8, 2.9)), cases.items(), strict=True
    ):
        region = fires(model, plane).view(200, 200).T.numpy()
        axes.imshow(
            region, origin="lower", extent=(-0.5, 1.5, -0.5, 1.5), cmap="Blues", vmin=0, vmax=3
        )
        axes.scatter(
            X[:, 0].numpy(), X[:, 1].numpy(), c=y.numpy(), cmap="Blues", edgecolors="black", s=120
        )
        axes.set(title=name, xlabel="x₁ (shaded: it fires)", xticks=[0, 1], yticks=[0, 1])
