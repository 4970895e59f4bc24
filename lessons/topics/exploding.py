"""A chain of layers that share one weight, and its exploding gradient"""

from typing import Annotated

import torch
from torch import Tensor, nn

from handgrad.lessons.page import Page
from handgrad.models.layers import Linear


def gradients(layers: list[Linear], w: float, x: float) -> tuple[Tensor, ...]:
    """ŷ, and ∂L/∂w for each different layer."""
    chain = nn.Sequential(*layers).double()
    weights = [nn.init.constant_(weight, w) for weight in chain.parameters()]
    y_hat = chain(torch.tensor([x], dtype=torch.float64))
    return y_hat, *torch.autograd.grad(y_hat**2 / 2, weights)


def explain(
    page: Page, n: Annotated[int, 1, 100] = 10, w: Annotated[float, -10, 10] = 2, x: float = 1
) -> None:
    def layer() -> Linear:
        return Linear(1, 1, bias=False, engine="manual")

    page.say("n linear layers each multiply by w. The target is 0, so L = ½ ŷ².")
    y_hat, *separate = gradients([layer() for _ in range(n)], w, x)
    page.show("ŷ = wⁿ x", y_hat)
    page.say("With a weight of its own, each layer gets ŷ x times the product of the others:")
    page.show("∂L/∂wₖ", torch.stack(separate))
    page.say("A shared weight, like an RNN's, gets the sum of those:")
    page.show("∂L/∂w", gradients([layer()] * n, w, x)[1])
    page.show("n w²ⁿ⁻¹ x²", n * w ** (2 * n - 1) * x**2)

    (axes,) = page.panels(1, size=(6, 3.6))
    for weight in dict.fromkeys((w, 1.0, 0.5)):
        sizes = [
            gradients([layer()] * k, weight, x)[1].abs().log10().item() for k in range(1, n + 1)
        ]
        axes.plot(range(1, n + 1), sizes, ".-", label=f"w = {weight:g}")
    axes.set(xlabel="layers", ylabel="log₁₀ |∂L/∂w|")
    axes.legend()
    axes.grid(alpha=0.3)
