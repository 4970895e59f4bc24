"""The chain rule on a graph: q = x + y, f = q z"""

from typing import Any

import torch

from handgrad.lessons.page import Page
from handgrad.models.layers.linear import linear, linear_backward


def explain(page: Page, x: float = -2, y: float = 5, z: float = -4) -> None:
    page.say(
        "This lesson finds the derivatives of f = (x + y) z by treating it as a graph of two "
        "nodes. The first node adds x and y to give q, and the second multiplies q by z. The "
        "forward pass computes the value of each node in turn."
    )
    # Both nodes are linear layers. The sum has the weights 1 and 1, and the product the weight z.
    inputs = torch.tensor([x, y], dtype=torch.float64)
    q, kept_by_sum = linear(inputs, inputs.new_ones(1, 2), None)
    f, kept_by_product = linear(q, inputs.new_tensor([[z]]), None)
    page.show("q = x + y", q)
    page.show("f = q z", f)

    page.say(
        "The backward pass starts at f, whose derivative with respect to itself is 1, and works "
        "towards the inputs. Each node takes the gradient that reaches it and multiplies it by "
        "its own derivative. For a product, that derivative is the other factor. For a sum, it is "
        "1."
    )
    df = page.show("∂f/∂f", torch.ones_like(f))
    dq, dz, _ = linear_backward(df, *kept_by_product)
    (dx, dy), *_ = linear_backward(dq, *kept_by_sum)
    page.show("∂f/∂q = z", dq)
    page.show("∂f/∂z = q", dz)
    page.show("∂f/∂x = ∂f/∂q · 1", dx)
    page.show("∂f/∂y = ∂f/∂q · 1", dy)
    page.say(
        "No node had to know anything about the rest of the graph. Backpropagation is this same "
        "rule, applied to every layer of a network. In fact, both nodes here were computed by "
        "handgrad's linear layer: the sum with the weights 1 and 1, and the product with the "
        "single weight z."
    )

    (axes,) = page.panels(1, size=(6.4, 3.2))
    places = {"x": (0, 2), "y": (0, 1), "z": (0, 0), "q": (1, 1.5), "f": (2, 0.75)}
    nodes: dict[str, Any] = {"x": (x, dx), "y": (y, dy), "z": (z, dz), "q": (q, dq), "f": (f, df)}
    for start, end in (("x", "q"), ("y", "q"), ("q", "f"), ("z", "f")):
        arrow = {"arrowstyle": "->", "shrinkA": 48, "shrinkB": 48}
        axes.annotate("", places[end], places[start], arrowprops=arrow)
    for name, (value, gradient) in nodes.items():
        text = f"{name} = {float(value):g}\n∂f/∂{name} = {float(gradient):g}"
        box = {"boxstyle": "round", "fc": "aliceblue"}
        axes.text(*places[name], text, ha="center", va="center", bbox=box)
    axes.set(xlim=(-0.4, 2.4), ylim=(-0.4, 2.4))
    axes.set_axis_off()
