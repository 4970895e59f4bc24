"""What every data set shares: three splits, their preparation, and their batches."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from lightning import LightningDataModule

from handgrad.datamodules.augmentation import Distortion
from handgrad.datamodules.batches import Batches
from handgrad.devices.precision import has_float64
from handgrad.devices.transfer import send
from handgrad.errors import UserError, require_positive
from handgrad.inputs.preparation import Preparation
from handgrad.inputs.splits import Split
from handgrad.models.registry import Registry, call
from handgrad.private_apis.lightning import batches_done_this_epoch

# A data set lives on a GPU if it takes no more than this share of the GPU's memory.
SHARE_OF_GPU = 0.25
ASSUMED_GPU_BYTES = 2**32  # for a GPU that is not CUDA's


class Data(LightningDataModule):
    """A data set, ready to be trained on.

    `splits` has the keys "train", "val" and "test". `preparation` was fitted on the training split
    alone. `notes` tell the user how the data was read.
    """

    def __init__(
        self,
        splits: dict[str, Split],
        preparation: Preparation,
        notes: Sequence[str] = (),
        *,
        batch_size: int = 128,
        num_workers: int = 0,
        seed: int = 0,
        **distortion: Any,
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size)
        if not 0 <= num_workers <= 256:
            raise UserError(f"data.num_workers must be from 0 to 256, got {num_workers}")
        self.splits, self.preparation, self.notes = splits, preparation, list(notes)
        self.data_shape, self.task = preparation.data_shape, preparation.task
        self.batch_size, self.num_workers, self.seed = batch_size, num_workers, seed
        self.distortion = Distortion(**distortion) if any(distortion.values()) else None
        if self.distortion and len(self.data_shape.input_shape) != 3:
            raise UserError("data.shift, rotate, zoom and flip are for images: leave them out")
        self._on_device: dict[torch.Tensor, torch.Tensor] = {}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the examples as read and split. A file's name and format do not affect it."""
        digest = hashlib.sha256()
        # Different data can look the same once it is scaled or numbered, so hash its meanings too.
        digest.update(repr(self.preparation.meanings()).encode())
        tensors = [tensor for split in self.splits.values() for tensor in split.examples()]
        for tensor in dict.fromkeys(tensors):
            digest.update(str(tuple(tensor.shape)).encode())
            digest.update(tensor.contiguous().numpy().reshape(-1).view("u1").data)
        return digest.hexdigest()

    def baselines(self) -> dict[str, float]:
        scores = self.preparation.baselines(self.splits["test"])
        return {f"test/{name}": score for name, score in scores.items()}

    def train_dataloader(self) -> Batches:
        processes = self.trainer.world_size if self.trainer else 1
        return self._batches(
            "train",
            self.batch_size * processes,
            epoch=self._epoch_seed,
            done=self._batches_done,
            distortion=self.distortion,
        )

    def val_dataloader(self) -> Batches:
        return self._batches("val", self.splits["val"].evaluation_batch(self.batch_size))

    def test_dataloader(self) -> Batches:
        return self._batches("test", self.splits["test"].evaluation_batch(self.batch_size))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        if batch[0].device == device:
            return batch
        if self.data_shape.padded:
            x, lengths, *others = batch
            return send(x, device), lengths, *(send(tensor, device) for tensor in others)
        return tuple(send(tensor, device) for tensor in batch)

    def _epoch_seed(self) -> tuple[int, int]:
        """This depends only on the run's seed and epoch, so every model sees the same batches."""
        epoch = self.trainer.current_epoch if self.trainer else 0
        return self.seed, epoch

    def _batches_done(self) -> int:
        """How many batches of the current epoch have been trained on already."""
        if not self.trainer:
            return 0
        return batches_done_this_epoch(self.trainer)

    def _batches(self, name: str, size: int, **options: Any) -> Batches:
        split = self.splits[name]
        if self.trainer:
            options |= {"rank": self.trainer.global_rank, "ranks": self.trainer.world_size}
            device = self.trainer.strategy.root_device
            if self._can_live_on(device):
                if not self._on_device:
                    self._on_device = {tensor: tensor.to(device) for tensor in self._contents()}
                moved: Any = {key: self._on_device[t] for key, t in split.contents().items()}
                split = replace(split, **moved)
        return Batches(split, size, workers=self.num_workers, **options)

    def _can_live_on(self, device: torch.device) -> bool:
        """If not, each batch is made on the CPU and then sent. Scaling may need float64."""
        if device.type == "cpu" or self.num_workers or not has_float64(device):
            return False
        memory = ASSUMED_GPU_BYTES
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
        return sum(tensor.nbytes for tensor in self._contents()) <= SHARE_OF_GPU * memory

    def _contents(self) -> list[torch.Tensor]:
        """The contents of all the splits. A tensor that several of them share is listed once."""
        tensors = [tensor for split in self.splits.values() for tensor in split.contents().values()]
        return list(dict.fromkeys(tensors))


class DataRegistry(Registry[Data]):
    def build(self, name: str, **settings: Any) -> Data:
        return call(f"data set {name!r}", self.find(name), settings)


DATA = DataRegistry("data set", "handgrad.datamodules")
"""Each builder takes `seed` and the keys of its YAML file."""
