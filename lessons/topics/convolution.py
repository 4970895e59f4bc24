"""Convolution finds edges, and pooling shrinks the map"""

from typing import Annotated

import torch

from handgrad.errors import UserError
from handgrad.lessons.page import Page
from handgrad.models.layers import AvgPool2d, Conv2d, MaxPool2d


@torch.no_grad()
def explain(
    page: Page,
    kernel: tuple[tuple[float, ...], ...] = ((-1, 0, 1), (-2, 0, 2), (-1, 0, 1)),
    stride: Annotated[int, 1, 4] = 1,
    padding: Annotated[int, 0, 4] = 0,
) -> None:
    size = len(kernel)
    if size > 7 or any(len(row) != size for row in kernel):
        raise UserError("kernel takes a square of up to 7×7, such as [[1,1],[-1,-1]]")
    image = torch.zeros(1, 12, 12)
    image[0, 3:9, 3:8] = 1  # a white box on black
    conv = Conv2d(1, 1, size, stride, padding, bias=False, engine="manual")
    conv.weight[0, 0] = torch.tensor(kernel)
    z = conv(image)

    page.say(
        "The image in this lesson is 12 pixels square, and shows a white box (1) on black (0). A "
        "convolution slides a small grid of weights, the kernel, across it. The pixels under the "
        "kernel are called the window. At each position, the output is the sum of each weight "
        "times the pixel under it. The default kernel is Sobel's, which responds to vertical "
        "edges."
    )
    page.say(
        "The kernel moves `stride` pixels at a time, over an image with a border of `padding` "
        "zeros. Those two and the kernel's side decide the size of the output. ⌊ ⌋ rounds down."
    )
    page.show("output's side = ⌊(12 + 2 padding − kernel) / stride⌋ + 1", z.shape[1])
    row, column = divmod(int(z.argmax()), z.shape[2])
    padded = torch.nn.functional.pad(image[0], [padding] * 4)
    window = padded[row * stride :, column * stride :][:size, :size]
    page.say(
        f"The largest output is at row {row} and column {column}, counted from 0. Here are the "
        "window at that place, the sum that it gives, and the whole row of the output. The sign ⊙ "
        "multiplies element by element."
    )
    page.show("window", window)
    page.show("Σ kernel ⊙ window", (conv.weight * window).sum())
    page.show("that row of the output", z[0, row])

    page.say(
        "Pooling shrinks the output by keeping one number from each block of 2×2. Max pooling "
        "keeps the largest value, and average pooling keeps the mean. Pooling has no weights. Here "
        "it is at work on two neighbouring rows."
    )
    largest = MaxPool2d(2, engine="manual")(z[None])[0]
    mean = AvgPool2d(2, engine="manual")(z[None])[0]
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
        if name == "image":
            axes.imshow(values[0].numpy(), cmap="gray")
        else:
            # The three outputs share one colour scale, and the kernel has its own.
            scaled_by = conv.weight if name == "kernel" else z
            reach = scaled_by.abs().max().item() or 1
            axes.imshow(values[0].detach().numpy(), cmap="RdBu_r", vmin=-reach, vmax=reach)
        axes.set(title=name, xticks=[], yticks=[])
