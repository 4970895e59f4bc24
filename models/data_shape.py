"""What a data set asks of a model."""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

Shape = tuple[int, ...]
"""The shape of one example: (features,), (steps, features) or (channels, height, width)."""


@dataclass(frozen=True)
class DataShape:
    """A model is called as `model(x)`, `model(x, lengths)` or `model(x, lengths, side)`."""

    input_shape: Shape  # (steps,) for tokens
    output_size: int
    vocabulary: int = 0  # if x holds token numbers, how many there are
    padded: bool = False  # sequences differ in length, so `lengths` follows x
    side_size: int = 0  # the features that come once for a whole sequence
    every_step: bool = False  # the output is (batch, steps, output_size)
    causal: bool = False  # the targets are later inputs, so no step may see ahead

    @property
    def input_size(self) -> int:
        return prod(self.input_shape)

    def example(self, batch: int, steps: int | None = None) -> tuple[Tensor, ...]:
        """Random inputs. `steps` replaces the length of a sequence, or an image's height."""
        random = torch.Generator().manual_seed(batch)
        shape = [batch, *self.input_shape]
        if steps:
            shape[2 if len(shape) == 4 else 1] = steps
        if self.vocabulary:
            inputs = [torch.randint(self.vocabulary, shape, generator=random)]
        else:
            inputs = [torch.randn(shape, generator=random)]
        if self.padded:
            inputs.append(torch.linspace(1, shape[1], batch).long())
        if self.side_size:
            inputs.append(torch.randn(batch, self.side_size, generator=random))
        return tuple(inputs)
