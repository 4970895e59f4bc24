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
        "The universal approximation theorem says that one hidden layer can imitate any "
        "continuous function f on a closed interval. Choose any tolerance ε > 0. With enough "
        "hidden units, and an activation that is not a polynomial, there are weights that bring "
        "the largest error below ε."
    )
    page.say(
        "This lesson builds such weights directly, without training. It cuts the interval from −1 "
        "to 1 into equal pieces, one for each ReLU unit. Unit k switches on at the point xₖ where "
        "its piece begins. Its output weight changes the slope there, so that the network's "
        "output runs straight from f(xₖ) to f(xₖ₊₁). The table gives the largest distance between "
        "the network and f, for each number of units."
    )
    f = FUNCTIONS[function]
    x = torch.linspace(-1, 1, 10_001, dtype=torch.float64)
    fits, errors = page.panels(2)
    fits.plot(x, f(x), "k", linewidth=3, alpha=0.3, label="f")
    largest = {}
    for width in widths:
        points = torch.linspace(-1, 1, width + 1, dtype=torch.float64)
        slopes = f(points).diff() / points.diff()
        mlp = MLP(1, [width], 1).double()
        W1, b1, W2, b2 = mlp.parameters()
        # Unit k computes relu(x − xₖ), and its output weight is the change of slope at xₖ.
        W1[:] = 1
        b1[:] = -points[:-1]
        W2[:] = slopes.diff(prepend=slopes.new_zeros(1))
        b2[:] = f(points[0])
        y = mlp(x[:, None])[:, 0]
        largest[width] = (y - f(x)).abs().max().item()
        if len(largest) <= 4:
            fits.plot(x, y, linewidth=1, label=f"{width} units")
    page.table(["hidden units", "largest error"], largest.items())
    page.say(
        "The shorter the straight pieces are, the more closely they can follow f. The theorem "
        "says only that such weights exist. It does not promise that training will find them."
    )

    fits.set(xlabel="x")
    fits.legend(fontsize=8)
    errors.loglog(list(largest), list(largest.values()), "o-")
    errors.set(xlabel="hidden units", ylabel="largest error")
