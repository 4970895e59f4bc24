"""Convolution finds edges, and pooling shrinks the map"""

from typing import Annotated

import torch

from handgrad.errors import UserError
from handgrad.lessons.page import Page
from handgrad.models.layers import AvgPool2d, Conv2d, MaxPool2d


@torch.no_grad()
def explain(
    page: Page, kernel: tuple[tuple[float, ...], ...] = ((-1, 0, 1), (-2, 0, 2), (-1, 0, 1)),
    stride: Annotated[int, 1, 4] = 1, padding: Annotated[int, 0, 4] = 0,
) -> None:  # fmt: skip
    size = len(kernel)
    if size > 7 or any(len(row) != size for row in kernel):
        raise UserError("kernel takes a square of up to 7×7, such as [[1,1],[-1,-1]]")
    image = torch.zeros(1, 12, 12)
    image[0, 3:9, 3:8] = 1  # a white box on black
    conv = Conv2d(1, 1, size, stride, padding, bias=False, engine="manual")
    conv.weight[0, 0] = torch.tensor(kernel)
    z = conv(image)

    page.say(
        "The image is a white box on black. One kernel slides over it; each output is "
        "the sum of the "
        "kernel times the window under it. The usual kernel is Sobel's, which answers to "
        "vertical edges."
    )
    page.show("output's side = ⌊(12 + 2 padding − kernel) / stride⌋ + 1", z.shape[1])
    row, column = divmod(int(z.argmax()), z.shape[2])
    padded = torch.nn.functional.pad(image[0], [padding] * 4)
    window = padded[row * stride :, column * stride :][:size, :size]
    page.say(f"The largest output is at row {row} and column {column}, counted from 0:")
    page.show("window", window)
    page.show("Σ kernel ⊙ window", (conv.weight * window).sum())
    page.show("that row of the output", z[0, row])
    page.say("Pooling keeps each 2×2 block's largest value, or its mean. It has no weights.")
    largest, mean = (kind(2, engine="manual")(z[None])[0] for kind in (MaxPool2d, AvgPool2d))
    pooled_row = min(row // 2, largest.shape[1] - 1)
    page.show("the two rows pooled together", z[0, 2 * pooled_row : 2 * pooled_row + 2])
    page.show("that row, max pooled", largest[0, pooled_row])
    page.show("that row, average pooled", mean[0, pooled_row])

    maps = {
        "image": image,
        "kernel": conv.weight[0],
        "convolved": z,
        "max pooled": largest,
        "average pooled": mean,
    }
    for axes, (name, values) in zip(page.panels(5, size=(2.4, 2.6)), maps.items(), strict=True):
        reach = (conv.weight if name == "kernel" else z).abs().max().item() or 1
        if name == "image":
            axes.imshow(values[0].numpy(), cmap="gray")
        else:
            axes.imshow(values[0].detach().numpy(), cmap="RdBu_r", vmin=-reach, vmax=reach)
        axes.set(title=name, xticks=[], yticks=[])
