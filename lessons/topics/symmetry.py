"""Units that start equal stay equal"""

from typing import Annotated

import torch
from torch.optim import SGD

from handgrad.lessons.page import Page, Seed
from handgrad.models import MLP
from handgrad.models.layers import CrossEntropyLoss


def explain(
    page: Page,
    hidden: Annotated[int, 2, 64] = 4,
    steps: Annotated[int, 1, 20_000] = 500,
    seed: Seed = 0,
) -> None:
    page.say(
        "This lesson shows why a network's weights start at random. It trains the same network "
        "twice: once with every weight starting at zero, and once from Xavier's random weights. "
        "The task is to tell the points inside a ring from those outside it, which takes at least "
        "three hidden units. The table's largest gap says how far the other hidden units' weights "
        "are from the first unit's after training."
    )
    x = torch.randn(200, 2, dtype=torch.float64)
    y = (x.norm(dim=1) > 1.2).long()
    rows = []
    for axes, init in zip(page.panels(2), ("zeros", "xavier"), strict=True):
        mlp = MLP(2, [hidden], 2, activation="sigmoid", init=init, engine="manual").double()
        W = next(mlp.parameters())  # the hidden layer's weights, with a row for each unit
        optimizer = SGD(mlp.parameters(), lr=0.5, momentum=0.9)
        history = []
        for _ in range(steps):
            history.append(W[:, 0].tolist())
            optimizer.zero_grad()
            loss = CrossEntropyLoss(engine="manual")(mlp(x), y)
            loss.backward()
            optimizer.step()
        largest_gap = (W - W[0]).abs().max()
        accuracy = (mlp(x).argmax(1) == y).double().mean()
        rows.append((init, largest_gap, loss, accuracy))
        axes.plot(history)
        axes.set(
            title=f"{init}: a line for each of {hidden} units",
            xlabel="step",
            ylabel="weight from x₁",
        )
    page.table(["start", "largest gap between units", "loss", "accuracy"], rows)
    page.say(
        "Hidden units with equal weights give equal outputs, and so they get equal gradients. "
        "Every step therefore changes them in the same way, and they never come to differ. "
        "However many such units a layer has, it can do no more than one of them could."
    )
