import gzip
import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from torchvision.datasets import MNIST

from handgrad.datamodules import DATA, Examples, TensorData
from handgrad.datamodules.batches import Batches
from handgrad.errors import UserError
from handgrad.inputs.splits import Dense
from support import idx_files

FILES = idx_files()
IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


def save(folder, files):
    Path(folder).mkdir(parents=True)
    for name, content in files.items():
        (Path(folder) / name).write_bytes(content)
    return str(folder)


def test_validation_comes_from_training_and_normalisation_from_what_remains():
    # The first channel holds the example's number, and the second is constant.
    x = torch.zeros(100, 2, 3, 3)
    x[:, 0] = torch.arange(100.0).view(100, 1, 1)
    data = TensorData(
        Examples(x, torch.arange(100)), Examples(x + 1e6, torch.arange(100)), "a" * 100
    )
    train, val = (
        Examples(*split.take(split.rows)) for split in map(data.splits.get, ("train", "val"))
    )
    assert sorted([*train.y.tolist(), *val.y.tolist()]) == list(range(100))
    assert len(val.y) == 10
    assert data.preparation.scaler.mean == pytest.approx([train.y.float().mean().item(), 0])
    assert train.x[:, 0].std(correction=0) == pytest.approx(1)
    assert not train.x[:, 1].any()
    assert x.max() == 99  # the caller's tensor is untouched


def test_batches_hold_each_example_once_and_none_alone():
    nine = torch.arange(9)
    batches = Batches(Dense(rows=nine, x=nine, y=-nine, scale=abs), 4, epoch=lambda: (0, 0))
    xs, ys = zip(*batches, strict=True)
    assert [len(x) for x in xs] == [4, 5]
    assert len(batches) == 2
    assert sorted(torch.cat(xs).tolist()) == list(range(9))
    assert torch.equal(torch.cat(ys), -torch.cat(xs))


@pytest.mark.parametrize(
    ("inside", "change"),
    [
        ("", lambda name, content: (name[:-3], gzip.decompress(content))),
        ("", lambda name, content: (name[:-3].replace("-idx", ".idx"), gzip.decompress(content))),
        ("", lambda name, content: (name, gzip.decompress(content))),
        ("", lambda name, content: (name.upper(), gzip.compress(gzip.decompress(content), 1))),
        ("MNIST/raw", lambda name, content: (name, content)),
    ],
)
def test_files_as_people_have_them(inside, change):
    clean = DATA.build("mnist", root=save("clean", FILES))
    folder = save(Path("other") / inside, dict(change(*item) for item in FILES.items()))
    before = sorted(Path("other").rglob("*"))
    Path(folder).chmod(0o555)
    assert DATA.build("mnist", root="other").fingerprint == clean.fingerprint
    assert sorted(Path("other").rglob("*")) == before
    x, y = clean.splits["test"].x, clean.splits["test"].y
    assert torch.equal(x[:, 0].float().mean(2).argmax(1), 2 * y)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({IMAGES: FILES[IMAGES][:500]}, "images-idx3-ubyte.gz is truncated"),
        ({IMAGES: gzip.decompress(FILES[IMAGES])[:-1]}, "is truncated"),
        ({IMAGES: gzip.decompress(FILES[IMAGES]) + b"0"}, "longer than its header"),
        ({IMAGES: FILES[IMAGES][:-8] + bytes(8)}, "damaged"),
        ({IMAGES: b""}, "truncated"),
        ({IMAGES: b"<html>Not found</html>"}, "not an idx file"),
        ({IMAGES: FILES[LABELS]}, "not an idx file"),
        ({IMAGES: b"\0\0\x08\x03" + b"\x7f" * 12}, "over the limit"),
        ({LABELS: idx_files(train=30)[LABELS]}, "60 images but .* 30 labels"),
        ({LABELS: gzip.decompress(FILES[LABELS])[:-1] + b"\x0c"}, "the label 12"),
    ],
)
def test_damaged_files_are_named(files, message):
    with pytest.raises(UserError, match=message):
        DATA.build("fashion_mnist", root=save("damaged", FILES | files))


def test_missing_files_are_named():
    with pytest.raises(UserError, match="has no train-labels-idx1-ubyte"):
        DATA.build("mnist", root=save("partial", {IMAGES: FILES[IMAGES]}))
    with pytest.raises(UserError, match="nowhere is not a folder"):
        DATA.build("mnist", root="nowhere")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A folder that a server on loopback offers as MNIST's only mirror."""
    folder = Path(save(tmp_path / "mirror", FILES))
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
    monkeypatch.setattr(
        MNIST, "resources", [(n, hashlib.md5(c).hexdigest()) for n, c in FILES.items()]
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield folder
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("spoil", [Path.unlink, lambda file: file.write_bytes(b"cut short")])
def test_download_fails_cleanly_then_succeeds_then_is_kept(mirror, spoil):
    spoil(mirror / LABELS)
    with pytest.raises(UserError, match=r"^could not download MNIST .*data.root.*$"):
        DATA.build("mnist")
    assert not list(Path("cache/handgrad/MNIST").iterdir())
    (mirror / LABELS).write_bytes(FILES[LABELS])
    downloaded = DATA.build("mnist")
    spoil(mirror / LABELS)
    assert DATA.build("mnist").fingerprint == downloaded.fingerprint
