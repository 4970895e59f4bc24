"""Random distortions of training images. torchvision's would give a whole batch the same one."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from handgrad.errors import UserError


@dataclass
class Distortion:
    shift: float = 0.0  # pixels, at most, each way
    rotate: float = 0.0  # degrees
    zoom: float = 0.0  # as a share of the size, for height and width apart
    flip: bool = False  # left to right

    def __post_init__(self) -> None:
        if not (0 <= self.shift < 1e4 and 0 <= self.rotate <= 180 and 0 <= self.zoom < 1):
            raise UserError(
                "data.shift cannot be negative, rotate is 0 to 180, and zoom 0 to below 1"
            )

    def draw(self, count: int, images: Tensor, random: np.random.Generator) -> Tensor:
        """(count, 2, 3): affine maps from a new pixel's place to its old one, both within ±1."""
        height, width = images.shape[2:]
        turn, wide, tall, right, down, mirror = random.uniform(-1, 1, (6, count))
        cos, sin = np.cos(np.radians(self.rotate * turn)), np.sin(np.radians(self.rotate * turn))
        wide, tall = 1 + self.zoom * wide, 1 + self.zoom * tall
        wide *= np.sign(mirror) if self.flip else 1
        # Whole pixels: a fraction of one would blur every image, and test images are sharp.
        right, down = (np.round((self.shift + 0.499) * way) for way in (right, down))
        rows = [
            [cos * wide, -sin * tall * height / width, 2 * right / width],
            [sin * wide * width / height, cos * tall, 2 * down / height],
        ]
        return torch.from_numpy(np.array(rows, np.float32).transpose(2, 0, 1)).to(images.device)

    @staticmethod
    def apply(images: Tensor, matrices: Tensor) -> Tensor:
        count, _, height, width = images.shape
        grid = (matrices.reshape(-1, 3) @ _places(height, width, images.device)).view(
            count, 2, height, width
        )
        return F.grid_sample(
            images, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
        )


@lru_cache(maxsize=4)
def _places(height: int, width: int, device: torch.device) -> Tensor:
    """(3, pixels): each pixel's x, y and 1."""
    identity = torch.eye(3, device=device)[None, :2]
    places = F.affine_grid(identity, [1, 1, height, width], align_corners=False).view(-1, 2)
    return F.pad(places, (0, 1), value=1).T.contiguous()
