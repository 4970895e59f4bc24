"""Random distortions of training images, with a different one for each image.

torchvision's transforms would give every image of a batch the same distortion.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from handgrad.devices.transfer import send
from handgrad.errors import UserError


@dataclass
class Distortion:
    """The most that an image may be changed in each way."""

    shift: float = 0.0  # in pixels, in each direction
    rotate: float = 0.0  # in degrees
    zoom: float = 0.0  # as a share of the size, drawn separately for height and width
    flip: bool = False  # whether to mirror left and right

    def __post_init__(self) -> None:
        if not (0 <= self.shift < 1e4 and 0 <= self.rotate <= 180 and 0 <= self.zoom < 1):
            raise UserError(
                "data.shift cannot be negative, rotate is 0 to 180, and zoom 0 to below 1"
            )

    def draw(self, count: int, images: Tensor, random: np.random.Generator) -> Tensor:
        """Draw `count` distortions, as affine matrices of shape (count, 2, 3), on the CPU.

        Each maps a pixel's new place to its old one. Both run from −1 to 1 across the image.
        """
        height, width = images.shape[2:]
        turn, wide, tall, right, down, mirror = random.uniform(-1, 1, (6, count))
        cos, sin = np.cos(np.radians(self.rotate * turn)), np.sin(np.radians(self.rotate * turn))
        wide, tall = 1 + self.zoom * wide, 1 + self.zoom * tall
        if self.flip:
            wide *= np.sign(mirror)
        # Shift by whole pixels. A fraction would blur every image, and test images are sharp.
        right, down = (np.round((self.shift + 0.499) * way) for way in (right, down))
        rows = [
            [cos * wide, -sin * tall * height / width, 2 * right / width],
            [sin * wide * width / height, cos * tall, 2 * down / height],
        ]
        return torch.from_numpy(np.array(rows, np.float32).transpose(2, 0, 1))

    @staticmethod
    def apply(images: Tensor, matrices: Tensor) -> Tensor:
        count, _, height, width = images.shape
        matrices = send(matrices, images.device)
        old_places = matrices.reshape(-1, 3) @ _places(height, width, images.device)
        grid = old_places.view(count, 2, height, width).permute(0, 2, 3, 1)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


@lru_cache(maxsize=4)
def _places(height: int, width: int, device: torch.device) -> Tensor:
    """A matrix of shape (3, pixels), with the column [x, y, 1] for each pixel."""
    identity = torch.eye(3, device=device)[None, :2]
    places = F.affine_grid(identity, [1, 1, height, width], align_corners=False).view(-1, 2)
    return F.pad(places, (0, 1), value=1).T.contiguous()
