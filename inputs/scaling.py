"""x ← (x − mean) / std, with one mean for each feature, or for each channel of an image."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from handgrad.inputs.stored import Stored

FAR = 20  # deviations: new inputs so far out, or so many times closer together, have other units
SAME_UNITS = "are the units the same?"


def has_other_units(scaled: np.ndarray) -> bool:
    """For new values of one feature, scaled as in training."""
    if not len(scaled):
        return False
    squeezed = len(scaled) >= 10 and 0 < scaled.std() < 1 / FAR
    return bool(abs(np.median(scaled)) > FAR or squeezed)


@dataclass
class Scaler(Stored, kind="scaler"):
    mean: list[float]
    std: list[float]

    def __post_init__(self) -> None:
        self._tensors: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    @staticmethod
    def fit(x: Tensor, rows: Tensor, lengths: Tensor | None = None) -> "Scaler":
        """From those rows alone, without their padding."""

        def blocks() -> Iterator[Tensor]:  # each (values, features), small enough for the cache
            for some in rows.split(max(1, 2**17 // max(x[0].numel(), 1))):
                block = x.index_select(0, some)
                if lengths is not None:
                    block = block[torch.arange(x.shape[1]) < lengths[some, None]]
                yield (block.movedim(1, -1) if x.dim() == 4 else block).flatten(0, -2).double()

        count, total, squares = 0, torch.zeros(()), torch.zeros(())
        origin = next(blocks())[0]  # sums about a typical value lose no digits
        for block in blocks():
            centred = block - origin
            count, total = count + len(block), total + centred.sum(0)
            squares = squares + centred.square_().sum(0)
        std = (squares / count - (total / count) ** 2).clamp(min=0).sqrt()
        return Scaler((origin + total / count).tolist(), std.where(std > 0, 1).tolist())

    def __call__(self, x: Tensor) -> Tensor:
        """As float32. Wider numbers, such as timestamps, are centred before they are narrowed."""
        wide = x.dtype in (torch.float64, torch.int64, torch.int32)
        key = x.device, torch.float64 if wide else torch.float32
        if key not in self._tensors:
            with torch.inference_mode(False):
                self._tensors[key] = torch.tensor(
                    [self.mean, self.std], device=key[0], dtype=key[1]
                )
        mean, std = self._tensors[key][:, :, None, None] if x.dim() == 4 else self._tensors[key]
        return x.to(key[1], copy=True).sub_(mean).div_(std).float()
