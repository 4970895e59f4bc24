"""Receptive fields: how much of the image one unit of each layer can see."""

from torch import nn

from handgrad.models.layers.windows import Pair, pair


def receptive_field(model: nn.Module) -> dict[str, Pair]:
    """The (height, width) in pixels that each convolution or pooling sees, by module name.

    The layers, handgrad's or torch's, must form a chain in the order that they were registered.
    """
    fields = {}
    R, jump = [1, 1], [1, 1]  # jump: the pixels between neighbouring units, ∏ of earlier strides
    for name, layer in model.named_modules(remove_duplicate=False):
        if not hasattr(layer, "kernel_size"):
            continue
        if getattr(layer, "transposed", False) or isinstance(layer, _UNSUPPORTED):
            raise ValueError(f"{name} is a {type(layer).__name__}, not a 2-D sliding window")
        kernel, stride = pair(layer.kernel_size), pair(layer.stride or layer.kernel_size)
        dilation = pair(getattr(layer, "dilation", 1))
        for axis in (0, 1):
            K = dilation[axis] * (kernel[axis] - 1) + 1  # a dilated kernel spans its gaps too
            R[axis] = R[axis] + (K - 1) * jump[axis]
            jump[axis] = jump[axis] * stride[axis]
        fields[name] = (R[0], R[1])
    return fields


_UNSUPPORTED = (nn.Conv1d, nn.Conv3d, nn.MaxPool1d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool3d)
