"""A convolutional network's kernels and feature maps, for TensorBoard."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from handgrad.inputs.splits import Split
from handgrad.models import layers
from handgrad.storage.trained import output_of

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

MOST_MAPS = 64


@torch.no_grad()
def show_filters(writer: "SummaryWriter", model: nn.Module, test: Split, step: int) -> None:
    """Each convolution's kernels, a column for each output map, and its maps for one test image."""

    def show(convolution: Any, inputs: Any, output: Tensor) -> None:
        name, W = names[convolution], convolution.weight[:MOST_MAPS, :16].cpu()
        whole = W.shape[1] in (1, 3) and next(iter(names)) is convolution
        kernels = W if whole else W.transpose(0, 1).flatten(0, 1)[:, None]
        tiles = _tiled(0.5 + kernels / (2 * W.abs().max().clamp(min=1e-30)), 8 if whole else len(W))
        writer.add_image(f"kernels/{name}", tiles, step)
        maps = stretched(output[0, :MOST_MAPS, None].cpu())
        writer.add_image(f"feature_maps/{name}", _tiled(maps, 8), step)

    names = {
        m: name for name, m in model.named_modules() if isinstance(m, layers.Conv2d | nn.Conv2d)
    }
    if names and len(test.rows):
        hooks = [convolution.register_forward_hook(show) for convolution in names]
        output_of(model, test.take(test.rows[:1])[:-1])
        for hook in hooks:
            hook.remove()


def stretched(images: Tensor) -> Tensor:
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
