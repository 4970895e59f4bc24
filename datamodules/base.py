"""What every data set shares: three parts, what was fitted on the first, and their batches."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from lightning import LightningDataModule

from handgrad.datamodules.augmentation import Distortion
from handgrad.datamodules.batches import Batches
from handgrad.errors import UserError, require_positive
from handgrad.inputs.preparation import Preparation
from handgrad.inputs.splits import Split
from handgrad.models.registry import Registry

MOST_ON_DEVICE = 2**30  # bytes; larger data sets go to a GPU batch by batch


class Data(LightningDataModule):
    """`parts` has "train", "val" and "test". `notes` tell the user how the data was read."""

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
        self._copies: dict[torch.Tensor, torch.Tensor] = {}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the examples as read and split. How a file was spelt or named is not in it."""
        digest = hashlib.sha256()  # scaled or numbered, different data could look the same
        digest.update(repr(self.preparation.meanings()).encode())
        for tensor in dict.fromkeys(t for split in self.splits.values() for t in split.examples()):
            digest.update(str(tuple(tensor.shape)).encode())
            digest.update(tensor.contiguous().numpy().reshape(-1).view("u1").data)
        return digest.hexdigest()

    def baselines(self) -> dict[str, float]:
        scores = self.preparation.baselines(self.splits["test"])
        return {f"test/{name}": score for name, score in scores.items()}

    def train_dataloader(self) -> Batches:
        def epoch() -> tuple[int, int]:  # so every model sees the same batches
            return self.seed, self.trainer.current_epoch if self.trainer else 0

        def done() -> int:
            return (
                self.trainer.fit_loop.epoch_loop.batch_progress.current.completed
                if self.trainer
                else 0
            )

        size = self.batch_size * (self.trainer.world_size if self.trainer else 1)
        return self._batches("train", size, epoch=epoch, done=done, distortion=self.distortion)

    def val_dataloader(self) -> Batches:
        return self._batches("val", self.splits["val"].evaluation_batch(self.batch_size))

    def test_dataloader(self) -> Batches:
        return self._batches("test", self.splits["test"].evaluation_batch(self.batch_size))

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return (
            batch
            if batch[0].device == device
            else tuple(t.to(device, non_blocking=True) for t in batch)
        )

    def _batches(self, name: str, size: int, **options: Any) -> Batches:
        split = self.splits[name]
        if self.trainer:
            options |= {"rank": self.trainer.global_rank, "ranks": self.trainer.world_size}
            device = self.trainer.strategy.root_device
            if not self.num_workers and sum(t.nbytes for t in self._tensors()) <= MOST_ON_DEVICE:
                self._copies = self._copies or {t: t.to(device) for t in self._tensors()}
                moved: Any = {key: self._copies[t] for key, t in split.tensors().items()}
                split = replace(split, **moved)
        return Batches(split, size, workers=self.num_workers, **options)

    def _tensors(self) -> list[torch.Tensor]:
        return list(
            dict.fromkeys(t for split in self.splits.values() for t in split.tensors().values())
        )


DATA: Registry[Data] = Registry("data set", "handgrad.datamodules")
"""Each builder takes `seed` and the keys of its YAML file."""
