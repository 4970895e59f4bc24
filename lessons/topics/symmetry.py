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
        "Hidden units with equal weights give equal outputs and get equal gradients, so "
        "no step can "
        "part them: the layer is worth one unit. The task, to tell the inside of a ring from its "
        "outside, takes at least three."
    )
    x = torch.randn(200, 2, dtype=torch.float64)
    y = (x.norm(dim=1) > 1.2).long()
    rows = []
    for axes, init in zip(page.panels(2), ("zeros", "xavier"), strict=True):
        mlp = MLP(2, [hidden], 2, activation="sigmoid", init=init, engine="manual").double()
        W, optimizer, path = next(mlp.parameters()), SGD(mlp.parameters(), lr=0.5, momentum=0.9), []
        for _ in range(steps):
            path.append(W[:, 0].tolist())
            optimizer.zero_grad()
            (loss := CrossEntropyLoss(engine="manual")(mlp(x), y)).backward()
            optimizer.step()
        rows.append((init, (W - W[0]).abs().max(), loss, (mlp(x).argmax(1) == y).double().mean()))
        axes.plot(path)
        axes.set(
            title=f"{init}: a line for each of {hidden} units",
            xlabel="step",
            ylabel="weight from x₁",
        )
    page.table(["start", "largest gap between units", "loss", "accuracy"], rows)
