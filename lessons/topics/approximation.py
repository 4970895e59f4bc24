"""Universal approximation: one hidden layer comes as close as you like"""

from typing import Annotated, Literal

import torch

from handgrad.lessons.page import Page
from handgrad.models import MLP

FUNCTIONS = {
    "wave": lambda x: torch.sin(6 * x) + x / 2,
    "bump": lambda x: 1 / (1 + 25 * x**2),
    "cusp": lambda x: (x - 0.2).abs().sqrt(),
}


@torch.no_grad()
def explain(
    page: Page,
    function: Literal["wave", "bump", "cusp"] = "wave",
    widths: tuple[Annotated[int, 1, 4096], ...] = (2, 4, 8, 16, 32, 64, 128),
) -> None:
    page.say(
        "For a continuous f on a closed interval and any ε, one hidden layer with a non-polynomial "
        "activation can bring the largest error below ε. Here the weights are built, not learned: "
        "ReLU unit k switches on at the point xₖ, and its output weight is the change of "
        "slope that "
        "joins f(xₖ) to f(xₖ₊₁). The theorem does not promise that training finds such weights."
    )
    f, x = FUNCTIONS[function], torch.linspace(-1, 1, 10_001, dtype=torch.float64)
    fits, errors = page.panels(2)
    fits.plot(x, f(x), "k", linewidth=3, alpha=0.3, label="f")
    largest = {}
    for width in widths:
        points = torch.linspace(-1, 1, width + 1, dtype=torch.float64)
        slopes = f(points).diff() / points.diff()
        mlp = MLP(1, [width], 1).double()
        W1, b1, W2, b2 = mlp.parameters()
        W1[:], b1[:] = 1, -points[:-1]
        W2[:], b2[:] = slopes.diff(prepend=slopes.new_zeros(1)), f(points[0])
        y = mlp(x[:, None])[:, 0]
        largest[width] = (y - f(x)).abs().max().item()
        if len(largest) <= 4:
            fits.plot(x, y, linewidth=1, label=f"{width} units")
    page.table(["hidden units", "largest error"], largest.items())
    fits.set(xlabel="x")
    fits.legend(fontsize=8)
    errors.loglog(list(largest), list(largest.values()), "o-")
    errors.set(xlabel="hidden units", ylabel="largest error")
