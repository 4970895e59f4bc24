"""Gradients vanish through deep sigmoid layers, and what cures that"""

from typing import Annotated, Any

import torch
from torch import Tensor

from handgrad.lessons.page import Page, Seed
from handgrad.models import MLP
from handgrad.models.layers import CrossEntropyLoss, Linear, Sigmoid

NETWORKS: dict[str, dict[str, Any]] = {
    "sigmoid": {"activation": "sigmoid", "init": "xavier"},
    "ReLU": {"activation": "relu", "init": "kaiming"},
    "Leaky ReLU": {"activation": "leaky_relu", "init": "kaiming"},
    "ELU": {"activation": "elu", "init": "xavier"},
    "sigmoid, batch norm": {"activation": "sigmoid", "init": "xavier", "batch_norm": True},
    "sigmoid, residual": {"activation": "sigmoid", "init": "xavier", "residual": True},
}


def deltas(mlp: MLP, x: Tensor, y: Tensor) -> list[Tensor]:
    """δˡ = ∂loss/∂zˡ for each layer, from the first to the output."""
    z: list[Tensor] = []
    for layer in mlp.modules():
        if isinstance(layer, Linear):
            layer.register_forward_hook(lambda layer, inputs, output: z.append(output))
    return list(torch.autograd.grad(CrossEntropyLoss(engine="manual")(mlp(x), y), z))


def explain(
    page: Page,
    depth: Annotated[int, 1, 200] = 10,
    width: Annotated[int, 2, 512] = 32,
    seed: Seed = 0,
) -> None:
    z = torch.linspace(-6, 6, 241, dtype=torch.float64, requires_grad=True)
    s = Sigmoid(engine="autograd")(z)
    (first,) = torch.autograd.grad(s.sum(), z, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), z)
    page.say(
        "This lesson shows why the first layers of a deep sigmoid network get almost no gradient. "
        "It starts with the sigmoid σ itself. Autograd measures its first derivative σ′ and its "
        "second derivative σ″ from z = −6 to 6. The first line gives the steepest slope, and the "
        "other two check the usual formulas for the derivatives."
    )
    first_gap = (first - s * (1 - s)).abs().max()
    second_gap = (second - s * (1 - s) * (1 - 2 * s)).abs().max()
    page.show("largest σ′", first.max())
    page.show("largest gap between σ′ and σ (1 − σ)", first_gap, 2)
    page.show("largest gap between σ″ and σ (1 − σ)(1 − 2σ)", second_gap, 2)

    page.say(
        "A layer multiplies its input by its weights W to get z, and then applies an activation f. "
        "Call the gradient of the loss with respect to z the layer's δ. Going back through a layer "
        "multiplies δ by Wᵀ and by the first derivative f′; higher derivatives play no part. For "
        "the sigmoid, f′ is at most ¼, and every layer contributes one such factor."
    )
    page.say(
        f"The table compares untrained networks of {depth} hidden layers. It gives the norm of δ "
        "at the first layer and at the output, and the ratio of the two. A ratio far below 1 "
        "means that the gradient has vanished on its way back."
    )
    slopes, depths = page.panels(2)
    x, y = torch.randn(256, width, dtype=torch.float64), torch.randint(2, (256,))
    rows = []
    for name, options in NETWORKS.items():
        mlp = MLP(width, [width] * depth, 2, engine="manual", **options).double()
        sizes = [delta.norm().item() for delta in deltas(mlp, x, y)]
        rows.append((name, options["init"], sizes[0], sizes[-1], sizes[0] / sizes[-1]))
        depths.semilogy(range(1, depth + 2), sizes, ".-", label=name)
    page.table(["network", "start", "‖δ‖, first layer", "‖δ‖, output", "ratio"], rows, digits=3)
    page.say(
        "The rows after the first are remedies. A ReLU has f′ = 1 wherever it is on, and so do "
        "Leaky ReLU and ELU. Batch norm rescales each z, which rescales δ too. A residual layer "
        "adds its input to its output, so δ also has a path that goes around the layer. The "
        "networks differ in their starting weights as well (the column “start”): Kaiming's are "
        "larger than Xavier's, to make up for the half of the units that a ReLU turns off."
    )

    for label, curve in (("σ", s), ("σ′", first), ("σ″", second)):
        slopes.plot(z.detach(), curve.detach(), label=label)
    slopes.set(xlabel="z")
    depths.set(xlabel="layer", ylabel="‖δ‖ before training")
    for axes in (slopes, depths):
        axes.legend(fontsize=8)
        axes.grid(alpha=0.3)
