"""An epoch of Fashion-MNIST with gradient tracking, beside the usual Lightning script."""

import io
import struct
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import grad_norm
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from handgrad.conf.schema import Config, GradientsConfig, OptimizerConfig, TrainerConfig
from handgrad.datamodules.mnist import FILES
from handgrad.models.reading import AsSequence
from handgrad.models.sequence import SequenceModel
from handgrad.training.progress import Stopwatch
from handgrad.training.run import Run

BATCH = 128
MODELS: dict[str, dict[str, Any]] = {
    "mlp": {"hidden_sizes": [256, 128]},
    "lenet": {},
    "lstm": {"hidden_size": 64},
}


def generate_images(folder: Path, scale: float) -> None:
    """Write random images and labels in Fashion-MNIST's format, `scale` times as many as it has."""
    random = torch.Generator().manual_seed(0)
    arrays = []
    for count in (round(60_000 * scale), round(10_000 * scale)):
        arrays.append(torch.randint(256, (count, 28, 28), generator=random, dtype=torch.uint8))
        arrays.append(torch.randint(10, (count,), generator=random, dtype=torch.uint8))
    for name, array in zip(FILES, arrays, strict=True):
        # The header says "unsigned bytes", and gives the number of dimensions and their sizes.
        header = struct.pack(f">{array.dim() + 1}I", 0x800 + array.dim(), *array.shape)
        (folder / name).write_bytes(header + array.numpy().tobytes())


def _plain_model(name: str) -> nn.Module:
    def dense(*widths: int) -> list[nn.Module]:
        hidden: list[nn.Module] = []
        for inputs, outputs in pairwise(widths[:-1]):
            hidden += [nn.Linear(inputs, outputs), nn.ReLU()]
        return [nn.Flatten(), *hidden, nn.Linear(widths[-2], widths[-1])]

    if name == "lstm":
        return SequenceModel(AsSequence(), nn.LSTM(28, 64, batch_first=True), 10)
    if name == "mlp":
        return nn.Sequential(*dense(784, 256, 128, 10))
    first = [nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*first, *second, *dense(400, 120, 84, 10))


class _UsualModule(LightningModule):
    """Logs `grad_norm` at every step, and histograms of the gradients at every tenth."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("val/loss", nn.functional.cross_entropy(self.model(batch[0]), batch[1]))

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.log_dict(grad_norm(self.model, 2))
        if self.global_step % 10 == 0:
            logger: Any = self.logger
            for name, parameter in self.model.named_parameters():
                logger.experiment.add_histogram(name, parameter.grad, self.global_step)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters())


class _UsualDataset(Dataset[tuple[Tensor, int]]):
    """What torchvision's FashionMNIST does for each example, on images that are already read."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels
        self.transform = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize(0.29, 0.35)]
        )

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index].numpy())), int(self.labels[index])


def _run(
    model: dict[str, Any], root: str | None, device: torch.device, tracking: bool, epochs: int
) -> Run:
    return Run(
        Config(
            name="bench",
            model=model | {"engine": "auto"},
            data={"name": "fashion_mnist", "root": root, "batch_size": BATCH},
            optimizer=OptimizerConfig("adam", lr=1e-3),
            trainer=TrainerConfig(accelerator=device.type, max_epochs=epochs),
            gradients=GradientsConfig(enabled=tracking),
        )
    )


def _handgrad_seconds(run: Run) -> float:
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        return run.fit(Path(folder))["train/seconds"] / int(run.config.trainer.max_epochs)


def _usual_seconds(name: str, run: Run) -> float:
    """Time the usual script on the same training and validation images as `run`."""
    loaders = []
    for split in ("train", "val"):
        examples: Any = run.data.splits[split]
        images, y = examples.x[examples.rows, 0].cpu(), examples.y[examples.rows].cpu()
        loaders.append(DataLoader(_UsualDataset(images, y), BATCH, shuffle=split == "train"))
    stopwatch = Stopwatch()
    with TemporaryDirectory() as folder:
        trainer = Trainer(
            accelerator=run.accelerator,
            devices=1,
            max_epochs=1,
            logger=TensorBoardLogger(folder),
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            callbacks=[stopwatch],
        )
        trainer.fit(_UsualModule(_plain_model(name)), loaders[0], loaders[1])
        return stopwatch.seconds


def time_epoch(
    name: str, root: str | None, device: torch.device, rounds: int, epochs: int
) -> dict[str, Any]:
    """The median seconds of an epoch, with its validation and checkpoints.

    Three runs take turns: handgrad with gradient tracking, handgrad without it, and the usual
    script. handgrad's runs last `epochs` epochs. The usual script runs only one, because all of its
    epochs cost the same.
    """
    model = {"name": name, **MODELS[name]}
    times: dict[str, list[float]] = {"handgrad": [], "untracked": [], "usual": []}
    for _ in range(rounds):
        tracked_run = _run(model, root, device, tracking=True, epochs=epochs)
        times["handgrad"].append(_handgrad_seconds(tracked_run))
        untracked_run = _run(model, root, device, tracking=False, epochs=epochs)
        times["untracked"].append(_handgrad_seconds(untracked_run))
        times["usual"].append(_usual_seconds(name, tracked_run))
    pairs = zip(times["handgrad"], times["untracked"], strict=True)
    share = median(tracked / untracked - 1 for tracked, untracked in pairs)
    medians = {key: median(values) for key, values in times.items()}
    return {"model": name, "tracking_share": share, **medians}
