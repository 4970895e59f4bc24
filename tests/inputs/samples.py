"""Small invented data sets, each with a rule that a model can learn."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from handgrad.datamodules import DATA


def plants(count=120):
    random = np.random.default_rng(0)
    kind = np.arange(count) % 3
    return pd.DataFrame(
        {
            "kind": np.array(["Fern", "Moss", "Érable"])[kind],
            "leaf length": (10 + 5 * kind + random.normal(size=count)).round(2),
            "mass": (3000 + 900 * kind + 100 * random.normal(size=count)).astype(int),
            "soil": random.choice(["clay", "sand"], count),
            "sown": pd.date_range("2020-01-05", periods=count, freq="5D").strftime("%Y-%m-%d"),
        }
    )


def reviews(count=300):
    random = np.random.default_rng(0)
    filler = ["the", "film", "was", "rather", "long", "and", "its", "music", "seemed", "old"]
    rows = []
    for place in range(count):
        words = list(random.choice(filler, random.integers(5, 12)))
        words.insert(random.integers(len(words)), ["awful", "lovely"][place % 2])
        rows.append((" ".join(words), ["bad", "good"][place % 2], random.normal()))
    return pd.DataFrame(rows, columns=["review", "verdict", "noise"])


def tides(count=600):
    """`level` follows `push` three hours later, on a slope. `noise` says nothing."""
    random = np.random.default_rng(0)
    push = random.normal(size=count + 3)
    return pd.DataFrame(
        {
            "time": pd.date_range("2024-01-01", periods=count, freq="h"),
            "level": 1000 + 0.05 * np.arange(count) + 4 * push[:-3],
            "push": push[3:],
            "noise": random.normal(size=count),
        }
    )


def shops(days=140):
    """Three weekly patterns, each a hundred times the one before."""
    random, dates = np.random.default_rng(0), pd.date_range("2023-01-02", periods=days)
    pattern = 10 + dates.day_of_week + 0.1 * random.normal(size=days)
    sizes = {"east": 1, "north": 100, "west": 10_000}
    return pd.concat(
        pd.DataFrame({"shop": name, "day": dates, "sales": size * pattern})
        for name, size in sizes.items()
    )


def running_signs(count=200, steps=9):
    """At each step, whether the input is positive. The padding is poisoned."""
    random = np.random.default_rng(0)
    x, lengths = random.normal(size=(count, steps, 2)), random.integers(2, steps + 1, count)
    y = np.where(x[:, :, 0] > 0, 7, 3)
    padding = np.arange(steps) >= lengths[:, None]
    x[padding], y[padding] = np.nan, 99
    return {"x": x, "y": y, "lengths": lengths}


def pictures(root, count=20):
    """Dark and light images, of mixed sizes and modes, among stray files."""
    random = np.random.default_rng(0)
    for name, shade in (("dark", 60), ("亮", 200)):
        (folder := Path(root, name)).mkdir(parents=True)
        for place in range(count):
            size = (*random.integers(20, 50, 2), 3)
            image = Image.fromarray((shade + random.integers(-40, 40, size)).astype(np.uint8))
            mode, suffix = [("RGB", "JPG"), ("L", "png"), ("RGBA", "png"), ("P", "gif")][place % 4]
            image.convert(mode).save(folder / f"{place}.{suffix}")
        for stray in ("notes.txt", "._0.jpg", ".DS_Store"):
            (folder / stray).write_text("stray")
    Path(root, ".ipynb_checkpoints").mkdir()


VERSE = "one red hen, two blue cats, ten old dogs.\n" * 150


def load(content, name="table", target="kind", **options):
    """The data set that a file with this text, or this frame, gives."""
    if isinstance(content, pd.DataFrame):
        content = content.to_csv(index=False)
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return DATA.build(name, path="t.csv", target=target, **options)


def noted(data, start):
    return any(note.startswith(start) for note in data.notes)
