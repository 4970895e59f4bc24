"""The chain rule on a graph: q = x + y, f = q z"""

from typing import Any

import torch

from handgrad.lessons.page import Page
from handgrad.models.layers.linear import linear, linear_backward


def explain(page: Page, x: float = -2, y: float = 5, z: float = -4) -> None:
    inputs = torch.tensor([x, y], dtype=torch.float64)
    page.say("Forward. Each node is a linear layer: the first has weights 1 and 1, the second z.")
    q, kept_by_sum = linear(inputs, inputs.new_ones(1, 2), None)
    f, kept_by_product = linear(q, inputs.new_tensor([[z]]), None)
    page.show("q = x + y", q)
    page.show("f = q z", f)

    page.say("Backward. Each node multiplies the gradient that reaches it by its own derivative.")
    df = page.show("∂f/∂f", torch.ones_like(f))
    dq, dz, _ = linear_backward(df, *kept_by_product)
    (dx, dy), *_ = linear_backward(dq, *kept_by_sum)
    page.show("∂f/∂q = z", dq)
    page.show("∂f/∂z = q", dz)
    page.show("∂f/∂x = ∂f/∂q · 1", dx)
    page.show("∂f/∂y = ∂f/∂q · 1", dy)

    (axes,) = page.panels(1, size=(6.4, 3.2))
    places = {"x": (0, 2), "y": (0, 1), "z": (0, 0), "q": (1, 1.5), "f": (2, 0.75)}
    nodes: dict[str, Any] = {"x": (x, dx), "y": (y, dy), "z": (z, dz), "q": (q, dq), "f": (f, df)}
    for start, end in ("xq", "yq", "qf", "zf"):
        arrow = {"arrowstyle": "->", "shrinkA": 48, "shrinkB": 48}
        axes.annotate("", places[end], places[start], arrowprops=arrow)
    for name, (value, gradient) in nodes.items():
        text = f"{name} = {float(value):g}\n∂f/∂{name} = {float(gradient):g}"
        axes.text(
            *places[name],
            text,
            ha="center",
            va="center",
            bbox={"boxstyle": "round", "fc": "aliceblue"},
        )
    axes.set(xlim=(-0.4, 2.4), ylim=(-0.4, 2.4))
    axes.set_axis_off()
