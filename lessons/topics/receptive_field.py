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
    strides = strides * (len(kernels) // len(strides))
    stack = nn.Sequential(
        *(
            Conv2d(1, 1, K, S, bias=False, engine="manual")
            for K, S in zip(kernels, strides, strict=True)
        )
    ).double()
    page.say(
        "Rₗ = Rₗ₋₁ + (Kₗ − 1) ∏ Sᵢ, over the strides of the layers before l, and R₀ = 1. "
        "To measure it, "
        "take the gradient of one unit: only the pixels that it sees get any. With all "
        "weights 1, that "
        "gradient counts each pixel's paths to the unit. The last two columns count the weights "
        "of the stack, and of one kernel that sees as far, for one channel throughout. A stack "
        "also has room for an activation after each layer."
    )
    image = torch.zeros(1, side, side, dtype=torch.float64, requires_grad=True)
    panels = page.panels(min(len(kernels), 5), size=(2.8, 2.9))
    maps, rows = image, []
    for layer, (conv, (R, _)) in enumerate(
        zip(stack, receptive_field(stack).values(), strict=True), 1
    ):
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
    page.say(f"This stack has {weights} weights, where one {R}×{R} kernel has {R * R}.")
