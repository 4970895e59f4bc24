"""A chain of layers that share one weight, and its exploding gradient"""

from typing import Annotated

import torch
from torch import Tensor, nn

from handgrad.lessons.page import Page
from handgrad.models.layers import Linear


def gradients(layers: list[Linear], w: float, x: float) -> tuple[Tensor, ...]:
    """Return ŷ, and ∂L/∂w for each layer. A layer that is listed many times has one gradient."""
    chain = nn.Sequential(*layers).double()
    weights = [nn.init.constant_(weight, w) for weight in chain.parameters()]
    y_hat = chain(torch.tensor([x], dtype=torch.float64))
    return y_hat, *torch.autograd.grad(y_hat**2 / 2, weights)


def explain(
    page: Page, n: Annotated[int, 1, 100] = 10, w: Annotated[float, -10, 10] = 2, x: float = 1
) -> None:
    def layer() -> Linear:
        return Linear(1, 1, bias=False, engine="manual")

    page.say(
        "This lesson passes one number, x, through a chain of n layers. Each layer only "
        "multiplies by the weight w, so the output ŷ is wⁿ x. The target is 0, which makes the "
        "loss L = ½ ŷ²."
    )
    y_hat, *separate = gradients([layer() for _ in range(n)], w, x)
    page.show("ŷ = wⁿ x", y_hat)
    page.say(
        "First suppose that each layer k has a weight of its own, wₖ, and that they all equal w. "
        "The gradient of wₖ is ŷ x times the product of all the other weights. Here it is for "
        "each layer."
    )
    page.show("∂L/∂wₖ", torch.stack(separate))
    page.say(
        "Now let all the layers share one weight, as the time steps of an RNN do. Its gradient is "
        "the sum of the n gradients above. The first line comes from backpropagation, and the "
        "second from differentiating L directly."
    )
    _, shared = gradients([layer()] * n, w, x)
    page.show("∂L/∂w", shared)
    page.show("n w²ⁿ⁻¹ x²", n * w ** (2 * n - 1) * x**2)
    page.say(
        "The number of layers is in the exponent. So as the chain gets longer, the gradient "
        "explodes if |w| > 1, and vanishes if |w| < 1."
    )

    (axes,) = page.panels(1, size=(6, 3.6))
    for weight in dict.fromkeys((w, 1.0, 0.5)):
        sizes = []
        for length in range(1, n + 1):
            _, gradient = gradients([layer()] * length, weight, x)
            sizes.append(gradient.abs().log10().item())
        axes.plot(range(1, n + 1), sizes, ".-", label=f"w = {weight:g}")
    axes.set(xlabel="layers", ylabel="log₁₀ |∂L/∂w|")
    axes.legend()
    axes.grid(alpha=0.3)
