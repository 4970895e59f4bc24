"""A classifier's confusion matrix and worst mistakes, for TensorBoard."""

import warnings
from collections.abc import Sequence
from math import ceil
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from handgrad.gradients.board import as_code
from handgrad.inputs.preparation import Preparation
from handgrad.inputs.splits import Split
from handgrad.inputs.tables.preparation import TablePreparation
from handgrad.pages.filters import stretched
from handgrad.storage.trained import output_of

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

WORST, MOST_CLASSES = 24, 30


@torch.no_grad()
def show_mistakes(
    writer: "SummaryWriter", model: nn.Module, preparation: Preparation, test: Split, step: int
) -> None:
    pieces = []
    for rows in test.rows.split(256):
        *inputs, y = test.take(rows)
        p, guess = output_of(model, inputs).softmax(dim=-1).max(dim=-1)
        known = y >= 0
        pieces.append((rows[known.nonzero()[:, 0]], y[known], guess[known], p[known]))
    rows, y, guess, p = map(torch.cat, zip(*pieces, strict=True))
    names = preparation.targets.names
    writer.add_image("test/confusion", _confusion(y, guess, names), step, dataformats="HWC")

    wrong = (guess != y).nonzero()[:, 0]
    worst = wrong[p[wrong].argsort(descending=True)[:WORST]]  # the surest first
    lines = []
    for place, key in zip(worst, test.keys_of(rows[worst]), strict=True):
        truth, answer = names[y[place]], names[guess[place]]
        line = f"{test.key} {key}: {truth} taken for {answer} (p = {p[place]:.2f})"
        if isinstance(preparation, TablePreparation) and preparation.vocabulary:
            tokens = test.take(rows[place, None])[0][0, :40]
            line += f": {preparation.vocabulary.decode(tokens.tolist())}"
        lines.append(line)
    writer.add_text("test/worst_mistakes", as_code("\n".join(lines) or "None."), step)
    if len(worst) and len(preparation.data_shape.input_shape) == 3:
        captions = [f"{_label(names, y[place])} → {_label(names, guess[place])}" for place in worst]
        picture = _mistaken_images(test.take(rows[worst])[0], captions)
        writer.add_image("test/worst_images", picture, step, dataformats="HWC")


def _label(names: Sequence[str], number: Tensor | int) -> str:
    """matplotlib's font has Latin, Greek and Cyrillic. Another name shows as its class's number."""
    name = names[int(number)]
    return name[:16] if all(ord(letter) < 0x530 for letter in name) else f"#{int(number)}"


def _confusion(y: Tensor, guess: Tensor, names: Sequence[str]) -> np.ndarray:
    from matplotlib.figure import Figure

    from handgrad.gradients.plots import pixels

    errors = y[guess != y].bincount(minlength=len(names))
    shown = errors.argsort(descending=True, stable=True)[:MOST_CLASSES].sort().values
    truths, guesses = ((labels[:, None] == shown).float() for labels in (y, guess))
    counts = (truths.T.double() @ guesses.double()).long().numpy()
    side = 3.4 + 0.2 * len(shown)
    figure = Figure((side, side), dpi=100, layout="constrained")
    axes = figure.subplots()
    shares = counts / truths.sum(0).clamp(min=1).numpy()[:, None]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        if count:
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(
                column, row, count, ha="center", va="center", color=colour, size=8, in_layout=False
            )
    labels = [_label(names, number) for number in shown.tolist()]
    axes.set_xticks(
        range(len(shown)), labels, rotation=90 * (max(map(len, labels)) > 3), parse_math=False
    )
    axes.set_yticks(range(len(shown)), labels, parse_math=False)
    which = f": the {len(shown)} classes with most mistakes" if len(shown) < len(names) else ""
    axes.set(xlabel="predicted", ylabel="true", title=f"Test examples{which}")
    with warnings.catch_warnings(action="ignore"):  # a missing glyph
        return pixels(figure)


def _mistaken_images(images: Tensor, captions: Sequence[str]) -> np.ndarray:
    from matplotlib.figure import Figure

    from handgrad.gradients.plots import pixels

    rows = ceil(len(images) / 6)
    figure = Figure((9, 1.5 * rows + 0.4), dpi=100)
    figure.suptitle("The surest mistakes: true → predicted", y=1 - 0.05 / figure.get_figheight())
    sheet = figure.add_axes((0, 0, 1, 1.5 * rows / figure.get_figheight()))
    for place, (image, caption) in enumerate(zip(stretched(images), captions, strict=True)):
        top, left = divmod(place, 6)
        shown = (image.permute(1, 2, 0) if len(image) == 3 else image[0]).numpy()
        sheet.imshow(shown, cmap="gray", extent=(left + 0.1, left + 0.9, top + 0.95, top + 0.15))
        sheet.text(left + 0.5, top + 0.12, caption, ha="center", size=8, parse_math=False)
    sheet.set(xlim=(0, 6), ylim=(rows, 0))
    sheet.set_axis_off()
    with warnings.catch_warnings(action="ignore"):
        return pixels(figure)
