"""A classifier's confusion matrix and worst mistakes, for TensorBoard."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from handgrad.gradients.board import as_code
from handgrad.inputs.preparation import Preparation
from handgrad.inputs.splits import Split
from handgrad.inputs.tables.preparation import TablePreparation
from handgrad.pages.filters import stretched
from handgrad.storage.trained import output_of

# matplotlib and torchvision are slow to import, so the functions that draw import them.
if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch.utils.tensorboard import SummaryWriter

MOST_MISTAKES = 24
MOST_CLASSES = 30  # in the confusion matrix
MOST_TOKENS = 40  # quoted from a misclassified text

# The picture of the mistakes has this many images in a row. The other sizes are in pixels.
ACROSS = 6
IMAGE_SIDE = 120
MARGIN = 15
TITLE_HEIGHT = 40


class Answers(NamedTuple):
    """The model's answers. Each tensor has one element for each label in the test split."""

    rows: Tensor
    truths: Tensor
    guesses: Tensor
    probabilities: Tensor  # that the model gave to its guess


@torch.no_grad()
def show_mistakes(
    writer: "SummaryWriter", model: nn.Module, preparation: Preparation, test: Split, step: int
) -> None:
    answers = _answers(model, test)
    names = preparation.targets.names
    writer.add_image("test/confusion", _pixels(_confusion(answers, names)), step, dataformats="HWC")

    worst = _surest_mistakes(answers)
    text = "\n".join(_described(worst, preparation, test))
    writer.add_text("test/worst_mistakes", as_code(text or "None."), step)

    has_images = len(preparation.data_shape.input_shape) == 3
    if has_images and len(worst.rows) > 0:
        captions = [
            f"{_label(names, truth)} → {_label(names, guess)}"
            for truth, guess in zip(worst.truths.tolist(), worst.guesses.tolist(), strict=True)
        ]
        figure = _captioned_images(test.take(worst.rows)[0], captions)
        writer.add_image("test/worst_images", _pixels(figure), step, dataformats="HWC")


def _answers(model: nn.Module, test: Split) -> Answers:
    rows, truths, guesses, probabilities = [], [], [], []
    for batch_rows in test.rows.split(256):
        *inputs, y = test.take(batch_rows)
        probability, guess = output_of(model, inputs).softmax(dim=-1).max(dim=-1)
        # A row may have a label for each time step, and a negative label means that there is none.
        labelled = y >= 0
        rows.append(batch_rows[labelled.nonzero()[:, 0]])
        truths.append(y[labelled])
        guesses.append(guess[labelled])
        probabilities.append(probability[labelled])
    return Answers(torch.cat(rows), torch.cat(truths), torch.cat(guesses), torch.cat(probabilities))


def _surest_mistakes(answers: Answers) -> Answers:
    """The wrong answers that the model was surest of, with the surest first."""
    wrong = (answers.guesses != answers.truths).nonzero()[:, 0]
    order = answers.probabilities[wrong].argsort(descending=True)
    surest = wrong[order[:MOST_MISTAKES]]
    return Answers(*(column[surest] for column in answers))


def _described(mistakes: Answers, preparation: Preparation, test: Split) -> list[str]:
    """A line of text for each mistake."""
    names = preparation.targets.names
    lines = []
    for place, key in enumerate(test.keys_of(mistakes.rows)):
        truth = names[mistakes.truths[place]]
        guess = names[mistakes.guesses[place]]
        probability = mistakes.probabilities[place]
        line = f"{test.key} {key}: {truth} taken for {guess} (p = {probability:.2f})"
        if isinstance(preparation, TablePreparation) and preparation.vocabulary:
            tokens = test.take(mistakes.rows[place, None])[0]
            line += f": {preparation.vocabulary.decode(tokens[0, :MOST_TOKENS].tolist())}"
        lines.append(line)
    return lines


def _label(names: Sequence[str], number: int) -> str:
    """A class's name, or its number if the name has letters that matplotlib's font lacks."""
    name = names[number]
    # The font has Latin, Greek and Cyrillic, which all come before U+0530.
    drawable = all(ord(letter) < 0x530 for letter in name)
    return name[:16] if drawable else f"#{number}"


def _confusion(answers: Answers, names: Sequence[str]) -> "Figure":
    """A row for each true class and a column for each guess, shaded by the share of the row."""
    from matplotlib.figure import Figure

    mistakes = answers.truths[answers.guesses != answers.truths].bincount(minlength=len(names))
    classes = mistakes.argsort(descending=True, stable=True)[:MOST_CLASSES].sort().values
    # These have a row for each answer, with a 1 in the column of its class.
    truths = (answers.truths[:, None] == classes).double()
    guesses = (answers.guesses[:, None] == classes).double()
    counts = (truths.T @ guesses).long().numpy()
    shares = counts / truths.sum(0).clamp(min=1).numpy()[:, None]

    side = 3.4 + 0.2 * len(classes)
    figure = Figure((side, side), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        if count > 0:
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(
                column, row, count, ha="center", va="center", color=colour, size=8, in_layout=False
            )

    labels = [_label(names, number) for number in classes.tolist()]
    rotation = 90 if any(len(label) > 3 for label in labels) else 0
    axes.set_xticks(range(len(classes)), labels, rotation=rotation, parse_math=False)
    axes.set_yticks(range(len(classes)), labels, parse_math=False)
    title = "Test examples"
    if len(classes) < len(names):
        title += f": the {len(classes)} classes with most mistakes"
    axes.set(xlabel="predicted", ylabel="true", title=title)
    return figure


def _captioned_images(images: Tensor, captions: Sequence[str]) -> "Figure":
    from matplotlib.figure import Figure
    from torchvision.utils import make_grid

    images = stretched(images).float()
    if images.shape[1] != 3:
        images = images[:, :1]
    # White space makes each image square, so that resizing keeps its proportions.
    side = max(images.shape[2:])
    below, beside = side - images.shape[2], side - images.shape[3]
    images = nn.functional.pad(images, (beside // 2, beside - beside // 2, 0, below), value=1)
    size = (IMAGE_SIDE, IMAGE_SIDE)
    if side <= IMAGE_SIDE:  # a small image keeps its sharp pixels
        images = nn.functional.interpolate(images, size, mode="nearest-exact")
    else:
        images = nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
    # Each image gets a white margin of its own, since `make_grid` gives a lone image none.
    tiles = nn.functional.pad(images, (MARGIN, MARGIN, MARGIN, MARGIN), value=1)
    grid = make_grid(tiles, nrow=ACROSS, padding=0, pad_value=1)

    tile_side = IMAGE_SIDE + 2 * MARGIN
    width, height = ACROSS * tile_side, grid.shape[1] + TITLE_HEIGHT
    figure = Figure((width / 100, height / 100), dpi=100)
    # The axes fill the figure, and their coordinates are the grid's pixels.
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(grid.permute(1, 2, 0).clamp(0, 1).numpy())
    axes.set(xlim=(0, width), ylim=(grid.shape[1], -TITLE_HEIGHT))
    axes.set_axis_off()
    title = "The surest mistakes: true → predicted"
    axes.text(width / 2, -TITLE_HEIGHT / 2, title, ha="center", size=12)
    for place, caption in enumerate(captions):
        row, column = divmod(place, ACROSS)
        x, y = (column + 0.5) * tile_side, row * tile_side + MARGIN - 5
        axes.text(x, y, caption, ha="center", size=8, parse_math=False)
    return figure


def _pixels(figure: "Figure") -> np.ndarray:
    from handgrad.gradients.plots import pixels

    # matplotlib warns of each letter that its font lacks.
    with warnings.catch_warnings(action="ignore"):
        return pixels(figure)
