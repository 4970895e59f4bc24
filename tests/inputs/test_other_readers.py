import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from handgrad.datamodules import DATA
from handgrad.errors import UserError
from handgrad.inputs.arrays import images
from handgrad.inputs.arrays import npz as arrays
from handgrad.inputs.text.vocabulary import tokenise
from samples import VERSE, pictures, running_signs


def text(content, **options):
    Path("t.txt").write_bytes(content)
    return DATA.build("text", path="t.txt", **options)


def test_text_is_utf8_unless_told_otherwise():
    verse = "红楼梦 é\n" + VERSE
    clean = text(verse.encode()).fingerprint
    assert text(verse.replace("\n", "\r\n").encode("utf-8-sig")).fingerprint == clean
    assert text(verse.encode("gb18030"), encoding="gb18030").fingerprint == clean
    for encoding in ("gb18030", "utf-16", "utf-16-le"):
        with pytest.raises(UserError, match=r"t.txt, line 1: .*data.encoding"):
            text(verse.encode(encoding))
    with pytest.raises(UserError, match="has 5 characters"):
        text(b"short")
    with pytest.raises(UserError, match="100,000"):
        text(VERSE.encode(), vocabulary=10**6)


def test_words_in_any_script():
    names, codes = tokenise("It's नमस्ते, мир!\n红楼 a", "words")
    assert [names[code] for code in codes] == [
        "It's",
        "नमस्ते",
        ",",
        "мир",
        "!",
        "\n",
        "红",
        "楼",
        "a",
    ]


def test_the_last_tenth_is_held_out_and_each_of_its_tokens_is_scored_once():
    content = VERSE * 8 + "§" * 50
    data = text(content.encode(), steps=7, batch_size=3)
    assert "§" not in data.preparation.vocabulary.tokens
    assert data.notes[1].startswith("50 of the")
    y = torch.cat([y for _, y in data.test_dataloader()], dim=1)
    assert len(y) > 1
    wanted = content[int(0.9 * len(content)) :].replace("§", "�")
    assert data.preparation.vocabulary.decode(y[y >= 0].tolist()) == wanted
    (_, first), (second, _), *_ = data.train_dataloader()
    assert torch.equal(first[:, -1], second[:, 0])


def npz(**named):
    np.savez("a.npz", **named)
    return DATA.build("arrays", path="a.npz")


X, Y = np.random.default_rng(0).normal(size=(40, 6)), np.arange(40) % 2


def test_arrays_as_people_save_them():
    clean = npz(x=X, y=Y).splits["test"].tensors()
    for y in (Y[:, None], Y.astype(float), Y.astype(bool), np.eye(2)[Y], np.array(["a", "b"])[Y]):
        torch.testing.assert_close(
            npz(X_train=np.asfortranarray(X), y_train=y).splits["test"].tensors(), clean
        )
    assert npz(x=X.astype(">f8"), y=Y).fingerprint == npz(x=X, y=Y).fingerprint
    assert npz(x=X, y=X[:, :2]).data_shape.output_size == 2
    assert npz(x=np.zeros((40, 9, 8, 3), np.uint8), y=Y).data_shape.input_shape == (3, 9, 8)
    given = npz(x=X, y=Y, x_test=X[:7] + 100, y_test=Y[:7])
    assert len(given.splits["test"]) == 7
    assert max(given.preparation.scaler.mean) < 1


def test_padding_is_in_no_statistic():
    found = running_signs()
    data = npz(**found)
    rows = data.splits["train"].rows
    assert data.preparation.targets.names == ["3", "7"]
    assert data.preparation.scaler.std == pytest.approx(np.nanstd(found["x"][rows], axis=(0, 1)))
    x, lengths, y = data.splits["train"].take(rows)
    assert x.isfinite().all()
    assert torch.equal((y >= 0).sum(1), lengths)


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"x": X.astype(object), "y": Y}, "a.npz: x holds pickled objects"),
        ({"data": X}, "no array x; it has data"),
        ({"x": X}, "needs y"),
        ({"x": X, "y": Y[:5]}, "x has 40 examples, and y"),
        ({"x": X, "y": 0 * Y}, "only '0'"),
        ({"x": np.where(X[3, 2] == X, np.nan, X), "y": Y}, r"x\[3, 2\] is nan"),
        ({"x": X, "y": np.append(Y[1:], np.nan)}, r"y\[39\] is nan"),
        ({"x": X[:, :, None], "y": Y, "lengths": 7 + Y}, r"lengths\[0\] is 7"),
        ({"x": X, "y": Y, "x_test": X[:, :2], "y_test": Y}, r"the model takes \(N, 6\)"),
    ],
)
def test_bad_arrays(named, message):
    with pytest.raises(UserError, match=message):
        npz(**named)


def test_an_array_past_the_limit_is_refused_from_its_header(monkeypatch):
    np.savez_compressed("a.npz", x=np.zeros((1000, 1000)))
    monkeypatch.setattr(arrays, "MOST_BYTES", 10**6)
    with pytest.raises(UserError, match=r"\(1000, 1000\), which takes the file over"):
        arrays.read_arrays("a.npz", [])
    Path("b.npz").write_bytes(Path("a.npz").read_bytes()[:-30])
    with pytest.raises(UserError, match="damaged"):
        arrays.read_arrays("b.npz", [])


def test_images_on_disk_equal_those_in_memory(monkeypatch, tmp_path):
    pictures("p")
    data = DATA.build("image_folder", path="p")
    assert data.preparation.targets.names == ["dark", "亮"]
    assert "left out 6 files" in data.notes[1]
    monkeypatch.setattr(images, "MOST_IN_MEMORY", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert DATA.build("image_folder", path="p").fingerprint == data.fingerprint
    assert not list((tmp_path / "cache/handgrad").iterdir())
    Path("p/dark/1.png").write_bytes(Path("p/dark/1.png").read_bytes()[:99])
    with pytest.raises(UserError, match=r"the image p/dark/1.png"):
        DATA.build("image_folder", path="p")


def test_train_and_test_folders_are_splits_and_not_classes():
    pictures("p/Train")
    pictures("p/test", count=3)
    data = DATA.build("image_folder", path="p")
    assert [len(part) for part in data.splits.values()] == [36, 4, 6]
    assert data.preparation.targets.names == ["dark", "亮"]


def test_depth_transparency_and_rotation():
    Image.fromarray(np.full((2, 2), 128 * 257, np.uint16)).save("deep.png")
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save("clear.png")
    turned = Image.fromarray(np.array([[255, 0], [0, 0]], np.uint8))
    exif = turned.getexif()
    exif[0x112] = 3  # upside down
    turned.save("turned.png", exif=exif)
    found = images.decode([Path(f"{n}.png") for n in ("deep", "clear", "turned")], 2, 2, Path())
    assert found[:, 0].reshape(3, 4).tolist() == [[128] * 4, [255] * 4, [0, 0, 0, 255]]


def test_no_array_is_ignored_without_a_word():
    data = npz(x=X, y=Y, X_valid=X[:9] + 1, valid_y=Y[:9], weights=Y)
    assert [len(part) for part in data.splits.values()] == [32, 9, 8]
    assert "not used in a.npz: weights" in data.notes
    with pytest.raises(UserError, match="needs y_val"):
        npz(x=X, y=Y, x_val=X)


def test_examples_that_a_supplied_test_set_shares_with_training_are_counted():
    data = npz(x=X, y=Y, x_test=np.r_[X[:3], X[:4] + 1], y_test=Y[:7])
    assert any(note.startswith("3 of the 7 examples in x_test") for note in data.notes)
    pictures("p/train")
    pictures("p/test", count=3)  # the same generator, so its first three are in training too
    notes = DATA.build("image_folder", path="p").notes
    assert any(note.startswith("3 of the 6 examples in test") for note in notes)


def test_many_copies_of_few_arrays_stay_together():
    parts = npz(x=np.tile(X[:20], (15, 1)), y=np.tile(Y[:20], 15)).splits
    train, val, test = (set((part.rows % 20).tolist()) for part in parts.values())
    assert len(train) + len(val) + len(test) == 20


def png_of_16_bit_colour(levels):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    header = struct.pack(">IIBBBBB", len(levels[0]), len(levels), 16, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def test_ten_bit_images_keep_their_levels():
    levels = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    colour = np.dstack([levels, levels.T, 1023 - levels])
    Image.new("L", (5, 5), 7).save("plain.png")
    Image.fromarray(levels).save("grey.tif")
    Path("colour.png").write_bytes(png_of_16_bit_colour(colour))
    files = [Path(name) for name in ("plain.png", "grey.tif", "colour.png")]
    plain, grey, coloured = images.decode(files, 32, 32, Path())
    assert (plain == 7).all()
    np.testing.assert_allclose(257 * grey[0], levels, atol=1e-3)
    np.testing.assert_allclose(257 * coloured.transpose(1, 2, 0), colour, atol=1e-3)


def test_the_baseline_for_text_guesses_by_frequency():
    baseline = text(b"aaab" * 5000).baselines()["test/baseline_perplexity"]
    assert baseline == pytest.approx(0.75**-0.75 * 0.25**-0.25, rel=1e-3)
