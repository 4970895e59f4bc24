"""What TensorBoard shows of a trained model: its mistakes, its kernels, and the text it writes."""

import re
import warnings
from collections.abc import Sequence
from itertools import islice
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from handgrad.models import layers
from handgrad.models.sampling import draw_tokens
from handgrad.storage.parts import Part
from handgrad.storage.preparation import Preparation, TablePreparation, TextPreparation
from handgrad.storage.preparation.vocabulary import UNKNOWN

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

WORST, MOST_CLASSES, MOST_MAPS, SAMPLED = 24, 30, 64, 300


def as_code(text: str) -> str:
    """Indented lines are code to Markdown, so the user's text stays text."""
    return "\n".join(f"    {line}" for line in re.split(r"\r\n|\r|\n", text))


class Samples(Callback):
    """After each epoch, from the same seed."""

    def __init__(self, text: TextPreparation) -> None:
        self.text = text

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if trainer.is_global_zero:
            model: Any = task.model
            start = torch.tensor([self.text.opening], device=task.device)
            drawn = draw_tokens(model.eval(), start, self.text.steps, 0.8, seed=0, never=UNKNOWN)
            sample = self.text.vocabulary.decode(islice(drawn, SAMPLED))
            model.train()
            trainer.logger.experiment.add_text("sample", as_code(sample), trainer.global_step - 1)  # type: ignore[union-attr]


@torch.no_grad()
def show_model(
    writer: "SummaryWriter", model: nn.Module, preparation: Preparation, test: Part, step: int
) -> None:
    model.eval()
    if preparation.task == "classification":
        _show_mistakes(writer, model, preparation, test, step)
    if len(preparation.form.input_shape) > 1:
        _show_convolutions(writer, model, test, step)


def _run(model: nn.Module, inputs: Sequence[Tensor]) -> Tensor:
    weight = next(model.parameters())
    return model(
        *(x.to(weight) if x.is_floating_point() else x.to(weight.device) for x in inputs)
    ).cpu()


def _show_mistakes(
    writer: "SummaryWriter", model: nn.Module, preparation: Preparation, test: Part, step: int
) -> None:
    pieces = []
    for rows in test.rows.split(256):
        *inputs, y = test.take(rows)
        p, guess = _run(model, inputs).softmax(dim=-1).max(dim=-1)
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
    if len(worst) and len(preparation.form.input_shape) == 3:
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
    for place, (image, caption) in enumerate(zip(_stretched(images), captions, strict=True)):
        top, left = divmod(place, 6)
        shown = (image.permute(1, 2, 0) if len(image) == 3 else image[0]).numpy()
        sheet.imshow(shown, cmap="gray", extent=(left + 0.1, left + 0.9, top + 0.95, top + 0.15))
        sheet.text(left + 0.5, top + 0.12, caption, ha="center", size=8, parse_math=False)
    sheet.set(xlim=(0, 6), ylim=(rows, 0))
    sheet.set_axis_off()
    with warnings.catch_warnings(action="ignore"):
        return pixels(figure)


def _show_convolutions(writer: "SummaryWriter", model: nn.Module, test: Part, step: int) -> None:
    """Each convolution's kernels, a column for each output map, and its maps for one test image."""

    def show(convolution: Any, inputs: Any, output: Tensor) -> None:
        name, W = names[convolution], convolution.weight[:MOST_MAPS, :16].cpu()
        whole = W.shape[1] in (1, 3) and next(iter(names)) is convolution
        kernels = W if whole else W.transpose(0, 1).flatten(0, 1)[:, None]
        tiles = _tiled(0.5 + kernels / (2 * W.abs().max().clamp(min=1e-30)), 8 if whole else len(W))
        writer.add_image(f"kernels/{name}", tiles, step)
        maps = _stretched(output[0, :MOST_MAPS, None].cpu())
        writer.add_image(f"feature_maps/{name}", _tiled(maps, 8), step)

    names = {
        m: name for name, m in model.named_modules() if isinstance(m, layers.Conv2d | nn.Conv2d)
    }
    if names:
        hooks = [convolution.register_forward_hook(show) for convolution in names]
        _run(model, test.take(test.rows[:1])[:-1])
        for hook in hooks:
            hook.remove()


def _stretched(images: Tensor) -> Tensor:
    """Each from 0 to 1."""
    low, high = images.amin((1, 2, 3), keepdim=True), images.amax((1, 2, 3), keepdim=True)
    return (images - low) / (high - low).clamp(min=1e-30)


def _tiled(images: Tensor, across: int) -> Tensor:
    """One picture, enlarged without blur. torchvision's `make_grid` is slow to import."""
    across = min(across, len(images))
    zoom = max(1, 640 // (across * images.shape[3]))
    images = images.float().repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    images = nn.functional.pad(images, (2, 2, 2, 2, 0, 0, 0, -len(images) % across), value=1)
    return torch.cat([torch.cat(list(row), dim=2) for row in images.split(across)], dim=1)
