"""LeNet: convolutions and poolings find features, and an MLP classifies them."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from handgrad.errors import UserError, choose, require_positive
from handgrad.models.data_shape import DataShape, Shape
from handgrad.models.initialisation import initialise_
from handgrad.models.layers import ACTIVATIONS, POOLINGS, BatchNorm, Conv2d
from handgrad.models.mlp import MLP
from handgrad.models.registry import MODELS

LENET5_SIDE = 32  # the image size that LeNet-5 was drawn for
SMALLEST_SIDE = 28  # padding makes this 32; `model=lenet` enlarges anything smaller


class LeNet(nn.Module):
    """By default LeNet-5's shape, with its 61,706 parameters, for 28×28 or 32×32 grey images.

    Each entry of `channels` adds `stack` convolutions with their activations, and a 2×2 pooling.
    The first convolution pads small images towards 32×32. Dropout acts in the dense layers.
    """

    def __init__(
        self,
        input_shape: Shape = (1, 28, 28),
        output_size: int = 10,
        *,
        channels: Sequence[int] = (6, 16),
        kernel_size: int = 5,
        stack: int = 1,
        hidden_sizes: Sequence[int] = (120, 84),
        pooling: str = "max",
        activation: str = "relu",
        init: str = "kaiming",
        batch_norm: bool = False,
        dropout: float = 0.0,
        engine: str = "auto",
    ) -> None:
        super().__init__()
        require_positive(channels=min(channels, default=0), kernel_size=kernel_size, stack=stack)
        f = choose("activation", activation, ACTIVATIONS)
        pool = choose("pooling", pooling, POOLINGS)
        colours, height, width = input_shape
        padding = min(stack * (kernel_size // 2), max(LENET5_SIDE - min(height, width), 0) // 2)
        self.features = nn.Sequential()
        for stage, (maps_in, maps) in enumerate(pairwise([colours, *channels]), start=1):
            for place in range(stack):
                name = f"{stage}_{place + 1}" if stack > 1 else f"{stage}"
                conv = Conv2d(
                    maps if place else maps_in,
                    maps,
                    kernel_size,
                    padding=padding,
                    bias=not batch_norm,
                    engine=engine,
                )
                initialise_(conv.weight, conv.bias, init)
                self.features.add_module(f"conv{name}", conv)
                if batch_norm:
                    self.features.add_module(f"norm{name}", BatchNorm(maps, engine=engine))
                self.features.add_module(f"activation{name}", f(engine=engine))
                height, width = (side + 2 * padding - kernel_size + 1 for side in (height, width))
                padding = 0
            self.features.add_module(f"pool{stage}", pool(2, engine=engine))
            height, width = height // 2, width // 2
            if min(height, width) < 1:
                raise UserError(
                    f"LeNet with {kernel_size}×{kernel_size} kernels leaves nothing of a "
                    f"{input_shape[1]}×{input_shape[2]} image at stage {stage} of {len(channels)}: "
                    "lower kernel_size or shorten channels"
                )
        self.classifier = MLP(
            channels[-1] * height * width,
            hidden_sizes,
            output_size,
            activation=activation,
            init=init,
            batch_norm=batch_norm,
            dropout=dropout,
            engine=engine,
        )

    def forward(self, x: Tensor) -> Tensor:
        maps = self.features(x)  # (batch, channels, height, width)
        return self.classifier(maps)  # (batch, output)


@MODELS.register("lenet")
def build(data_shape: DataShape, **options: Any) -> nn.Module:
    if len(data_shape.input_shape) == 1 or data_shape.padded or data_shape.every_step:
        raise UserError("lenet needs images, with one target each: try model=mlp or model=lstm")
    stages: OrderedDict[str, nn.Module] = OrderedDict()
    colours, height, width = (1, *data_shape.input_shape)[-3:]
    if len(data_shape.input_shape) == 2:
        stages["grey"] = nn.Unflatten(1, (1, height))
    if (side := min(height, width)) < SMALLEST_SIDE:
        height, width = height * SMALLEST_SIDE // side, width * SMALLEST_SIDE // side
        stages["enlarge"] = nn.Upsample((height, width), mode="bilinear")
    stages["lenet"] = LeNet((colours, height, width), data_shape.output_size, **options)
    return nn.Sequential(stages) if len(stages) > 1 else stages["lenet"]
