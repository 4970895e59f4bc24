"""Data sets that fit in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor

from handgrad.datamodules.batches import Batches
from handgrad.errors import UserError, require_positive
from handgrad.models.registry import Registry, Shape


class Examples(NamedTuple):
    x: Tensor  # (examples, *shape of one)
    y: Tensor  # (examples,) class numbers, or (examples, targets) values

    def split(self, fraction: float, seed: int) -> tuple["Examples", "Examples"]:
        """Most of the examples, and a random `fraction` of them."""
        order = torch.from_numpy(np.random.default_rng(seed).permutation(len(self.x)))
        held, rest = order.tensor_split([round(fraction * len(order))])
        return Examples(self.x[rest], self.y[rest]), Examples(self.x[held], self.y[held])


class TensorData(LightningDataModule):
    """Holds out validation examples from `train`, and normalises by what remains of it.

    With `classes`, the names of the labels, the task is classification; without, regression.
    """

    def __init__(
        self,
        train: Examples,
        test: Examples,
        classes: Sequence[str] | None = None,
        *,
        batch_size: int = 128,
        val_fraction: float = 0.1,
        split_seed: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size)
        if not (0 < val_fraction < 1 and 0 < round(val_fraction * len(train.x)) < len(train.x) - 1):
            raise UserError(
                f"val_fraction={val_fraction} must leave some of the {len(train.x)} examples on "
                "each side: try 0.1"
            )
        if split_seed < 0:
            raise UserError(f"split_seed cannot be negative, got {split_seed}")
        self.classes, self.batch_size, self.seed = classes, batch_size, seed
        self.task = "regression" if classes is None else "classification"
        self.input_shape: Shape = tuple(train.x.shape[1:])
        self.output_size = train.y.shape[1] if classes is None else len(classes)

        train, val = train.split(val_fraction, split_seed)
        parts = {"train": train, "val": val, "test": test}
        self.parts = {
            name: Examples(x.to(torch.float32, copy=True), y) for name, (x, y) in parts.items()
        }
        x = self.parts["train"].x
        feature = 1 if x.dim() == 4 else x.dim() - 1  # an image has one mean for each channel
        over = [dim for dim in range(x.dim()) if dim != feature]
        std, self.mean = torch.std_mean(x, over, correction=0, keepdim=True)
        self.std = torch.where(std > 0, std, 1)
        for part in self.parts.values():
            part.x.sub_(self.mean).div_(self.std)

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs to prepare new examples as these were prepared."""
        classes = None if self.classes is None else list(self.classes)
        shapes = {"input_shape": list(self.input_shape), "output_size": self.output_size}
        return {**shapes, "classes": classes, "mean": self.mean, "std": self.std}

    def train_dataloader(self) -> Batches:
        return Batches(*self._on_device("train"), self.batch_size, self._order)

    def val_dataloader(self) -> Batches:
        return Batches(*self._on_device("val"), 4 * self.batch_size)  # no gradients to hold

    def test_dataloader(self) -> Batches:
        return Batches(*self._on_device("test"), 4 * self.batch_size)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return batch  # it was cut from tensors on the device

    def _order(self) -> Tensor:
        """Depends on the seed and the epoch alone, so every model sees the same batches."""
        epoch = self.trainer.current_epoch if self.trainer else 0
        generator = np.random.default_rng([self.seed, epoch])
        return torch.from_numpy(generator.permutation(len(self.parts["train"].x)))

    def _on_device(self, name: str) -> Examples:
        """One copy to the GPU, instead of one for each batch."""
        if self.trainer:
            device = self.trainer.strategy.root_device
            self.parts[name] = Examples(*(tensor.to(device) for tensor in self.parts[name]))
        return self.parts[name]


DATA: Registry[TensorData] = Registry("data set", "handgrad.datamodules")
"""Each builder takes `seed` and the keys of its YAML file."""
