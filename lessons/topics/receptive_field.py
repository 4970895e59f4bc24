"""How much of the image a unit sees, and why small kernels are stacked"""

from typing import Annotated

import torch
from torch import nn

from handgrad.errors import UserError
from handgrad.lessons.page import Page
from handgrad.models import receptive_field
from handgrad.models.layers import Conv2d

Sizes = tuple[Annotated[int, 1, 15], ...]


def explain(
    page: Page, side: Annotated[int, 1, 256] = 7, kernels: Sizes = (3, 3, 3), strides: Sizes = (1,)
) -> None:
    if len(strides) not in (1, len(kernels)):
        raise UserError("give one stride for all the kernels, or one for each")
    if len(strides) == 1:
        strides = strides * len(kernels)
    convolutions = [
        Conv2d(1, 1, K, S, bias=False, engine="manual")
        for K, S in zip(kernels, strides, strict=True)
    ]
    stack = nn.Sequential(*convolutions).double()
    page.say(
        "A unit's receptive field is the square of the image that can affect it. In a stack of "
        "convolutions, each layer widens the field. Let Rₗ be the side of the field after layer "
        "l, Kₗ the side of that layer's kernel, and Sᵢ the stride of layer i. Starting from one "
        "pixel, R₀ = 1:"
    )
    page.formula("Rₗ = Rₗ₋₁ + (Kₗ − 1) ∏ Sᵢ, where the product is over the layers before l")
    page.say(
        "The table gives the field by this formula, and also as measured. To measure it, take the "
        "gradient of one unit with respect to the image: only the pixels that the unit sees get "
        "any gradient. With every weight set to 1, a pixel's gradient is its number of paths to "
        "the unit, which is what the picture shows. The last two columns count the weights of the "
        "stack so far, and those of a single kernel with the same field. Every layer has one "
        "channel."
    )
    image = torch.zeros(1, side, side, dtype=torch.float64, requires_grad=True)
    panels = page.panels(min(len(kernels), 5), size=(2.8, 2.9))
    fields = [height for height, _ in receptive_field(stack).values()]
    maps, rows = image, []
    for layer, (conv, R) in enumerate(zip(stack, fields, strict=True), start=1):
        if kernels[layer - 1] > maps.shape[1]:
            raise UserError(
                f"layer {layer}'s kernel is larger than its input: set side to {R} or more"
            )
        nn.init.ones_(next(conv.parameters()))
        maps = conv(maps)
        middle = maps.shape[1] // 2
        (paths,) = torch.autograd.grad(maps[0, middle, middle], image, retain_graph=True)
        seen = paths[0].any(dim=0).nonzero()
        weights = sum(weight.numel() for weight in stack[:layer].parameters())
        rows.append((layer, maps.shape[1], R, seen.max() - seen.min() + 1, weights, R * R))
        axes = panels[min(layer, len(panels)) - 1]
        axes.imshow(paths[0].where(paths[0] > 0, torch.nan).numpy(), cmap="viridis")
        axes.set(title=f"layer {layer} sees {R}×{R}", xticks=[], yticks=[])
    page.table(
        ["layer", "output side", "field", "measured", "weights so far", "one kernel's"], rows
    )
    page.say(
        f"This stack has {weights} weights, where one {R}×{R} kernel has {R * R}. A stack also has "
        "room for an activation after each of its layers."
    )
