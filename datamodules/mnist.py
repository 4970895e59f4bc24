"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

import socket
import sys
from functools import partial
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from handgrad.datamodules.base import DATA
from handgrad.datamodules.tensors import Examples, TensorData
from handgrad.devices.cache import cache_folder
from handgrad.errors import UserError
from handgrad.inputs.arrays import idx

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
CLASSES = {
    "MNIST": list("0123456789"),
    "FashionMNIST": [
        "T-shirt/top",
        "Trouser",
        "Pullover",
        "Dress",
        "Coat",
        "Sandal",
        "Shirt",
        "Sneaker",
        "Bag",
        "Ankle boot",
    ],
}


def load(name: str, root: str | None = None, **options: Any) -> TensorData:
    """`name` is the data set's class in torchvision."""
    folder = cache_folder() / name if root is None else Path(root).expanduser()
    if root is None and not all(idx.find(folder, file) for file in FILES):
        download(name, folder)
    paths = [_locate(folder, name, file) for file in FILES]
    train, test = _examples(*paths[:2]), _examples(*paths[2:])
    if train.x.shape[1:] != test.x.shape[1:]:
        raise UserError(f"{paths[0]} and {paths[2]} hold images of different sizes: get them again")
    return TensorData(train, test, CLASSES[name], white=255, **options)


def download(name: str, folder: Path) -> None:
    """Files reach `folder` only once torchvision has verified them."""
    from torchvision import datasets

    print(f"Downloading {name} to {folder}", file=sys.stderr)
    old_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(old_timeout or 30)  # torchvision would wait for ever
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as scratch:
            raw = Path(getattr(datasets, name)(scratch, download=True).raw_folder)
            for file in raw.glob("*.gz"):
                file.replace(folder / file.name)
    except (RuntimeError, OSError, HTTPException) as error:
        cause = str(error).strip().splitlines()[-1]
        raise UserError(
            f"could not download {name} ({cause}): check the network, or set data.root to a "
            "folder with its four idx files"
        ) from error
    finally:
        socket.setdefaulttimeout(old_timeout)


def _locate(folder: Path, name: str, file: str) -> Path:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder: set data.root to the one with {name}'s files")
    # The last two places are where torchvision puts the files.
    for place in (folder, folder / "raw", folder / name / "raw"):
        if path := idx.find(place, file):
            return path
    raise UserError(
        f"{folder} has no {file} or {file}.gz: put it there, or leave out data.root to download it"
    )


def _examples(images: Path, labels: Path) -> Examples:
    x, y = idx.read(images, 3), idx.read(labels, 1)
    if len(x) != len(y):
        raise UserError(
            f"{images} has {len(x)} images but {labels} {len(y)} labels: get them again"
        )
    if y.max() > 9:
        raise UserError(f"{labels} has the label {y.max()}, but this data set has only 0 to 9")
    return Examples(x[:, None], y.long())


DATA.register("mnist")(partial(load, "MNIST"))
DATA.register("fashion_mnist")(partial(load, "FashionMNIST"))
