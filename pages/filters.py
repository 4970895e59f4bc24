"""A convolutional network's kernels and feature maps, for TensorBoard."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from handgrad.inputs.splits import Split
from handgrad.models.around_cells import modules_outside_cells
from handgrad.models.twins import with_ours
from handgrad.storage.trained import output_of

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

MOST_MAPS = 64
MOST_INPUT_CHANNELS = 16
ACROSS = 8  # tiles in a row
WIDTH = 640  # small tiles are enlarged until a row has about this many pixels


@torch.no_grad()
def show_filters(writer: "SummaryWriter", model: nn.Module, test: Split, step: int) -> None:
    """Draw each convolution's kernels, and its feature maps for the first test image."""
    kinds = with_ours(nn.Conv2d)
    modules = modules_outside_cells(model).items()
    names = {module: name for name, module in modules if isinstance(module, kinds)}
    if not names or len(test.rows) == 0:
        return
    first = next(iter(names))

    def show(convolution: Any, inputs: Any, output: Tensor) -> None:
        name = names[convolution]
        kernels = _kernel_grid(convolution.weight, reads_image=convolution is first)
        writer.add_image(f"kernels/{name}", kernels, step)
        maps = stretched(output[0, :MOST_MAPS, None].cpu())
        writer.add_image(f"feature_maps/{name}", _grid(maps, ACROSS), step)

    hooks = [convolution.register_forward_hook(show) for convolution in names]
    *inputs, _ = test.take(test.rows[:1])
    output_of(model, inputs)
    for hook in hooks:
        hook.remove()


def stretched(images: Tensor) -> Tensor:
    """The images, each scaled so that its values run from 0 to 1."""
    low = images.amin((1, 2, 3), keepdim=True)
    high = images.amax((1, 2, 3), keepdim=True)
    return (images - low) / (high - low).clamp(min=1e-30)


def _kernel_grid(weight: Tensor, reads_image: bool) -> Tensor:
    """The kernels as one picture, in which a weight of zero is mid-grey."""
    W = weight[:MOST_MAPS, :MOST_INPUT_CHANNELS].cpu()
    maps, channels, height, width = W.shape
    shades = 0.5 + W / (2 * W.abs().max().clamp(min=1e-30))
    if reads_image and channels in (1, 3):
        # Each kernel is itself a small image, in grey or in colour.
        return _grid(shades, ACROSS)
    # Otherwise there is a row for each input channel, and a column for each feature map.
    return _grid(shades.transpose(0, 1).reshape(channels * maps, 1, height, width), maps)


def _grid(images: Tensor, across: int) -> Tensor:
    """The images as the tiles of one picture, enlarged without blur."""
    from torchvision.utils import make_grid  # torchvision is slow to import

    across = min(across, len(images))
    zoom = max(1, WIDTH // (across * images.shape[3]))
    enlarged = images.float().repeat_interleave(zoom, dim=2).repeat_interleave(zoom, dim=3)
    return make_grid(enlarged, nrow=across, padding=4, pad_value=1)
