"""Receptive fields: how much of the image one unit of each layer can see."""

from torch import nn

from handgrad.errors import UserError
from handgrad.models.layers.windows import Pair, pair
from handgrad.models.twins import with_ours

WINDOWS = with_ours(nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)
RESAMPLING = ("Conv", "Pool", "Unpool", "Upsampl", "Shuffle", "Unshuffle")  # in torch.nn's names


def receptive_field(model: nn.Module) -> dict[str, Pair]:
    """The (height, width) in pixels that each convolution or pooling sees, by module name.

    The layers, handgrad's or torch's, must form a chain in the order that they were registered.
    If the chain starts by enlarging the image, the pixels are the enlarged image's.
    """
    fields: dict[str, Pair] = {}
    R, jump = [1, 1], [1, 1]  # jump: the pixels between neighbouring units, ∏ of earlier strides
    obstacle = None
    for name, layer in model.named_modules(remove_duplicate=False):
        if not isinstance(layer, WINDOWS):
            if fields and _resamples(type(layer)):
                obstacle = f"{name}, a {type(layer).__name__}"
            continue
        if obstacle:
            raise UserError(f"the receptive field of {name} cannot be followed through {obstacle}")
        kernel, stride = pair(layer.kernel_size), pair(layer.stride)
        dilation = pair(getattr(layer, "dilation", 1))
        for axis in (0, 1):
            K = dilation[axis] * (kernel[axis] - 1) + 1  # a dilated kernel spans its gaps too
            R[axis] = R[axis] + (K - 1) * jump[axis]
            jump[axis] = jump[axis] * stride[axis]
        fields[name] = (R[0], R[1])
    return fields


def _resamples(kind: type[nn.Module]) -> bool:
    """Whether it is one of torch.nn's other layers that change which pixels a unit sees."""
    return kind.__module__.startswith("torch") and any(word in kind.__name__ for word in RESAMPLING)
