"""The conclusions that docs/results.md draws from each named comparison."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch.nn.functional import cross_entropy as loss

from handgrad.datamodules import DATA
from handgrad.models.layers import AvgPool2d, MaxPool2d
from handgrad.storage.trained import load
from support import ROOT

pytestmark = pytest.mark.long


@pytest.fixture
def compare(handgrad):
    """Runs an experiment, and returns only those metrics that its table prints."""

    def call(name, *keys):
        outcome = handgrad("train", f"experiment={name}", "trainer=cpu", "run_dir=sweep")
        assert not outcome.failed, outcome.err
        assert Path("sweep/results.png").exists()
        table = pd.read_csv("sweep/results.csv", index_col=list(keys))
        assert (table["runs"] == 3).all()
        printed = re.search(r"^.* runs (.*) seconds$", outcome.out, re.MULTILINE)[1].split()
        table = table[[f"{metric} {kind}" for metric in printed for kind in ("mean", "std")]]
        return table.rename(columns=lambda column: column.removesuffix(" mean"))

    return call


def models_of(setting):
    """The last epoch's model for each seed."""
    models = [load(file).model for file in Path("sweep").glob(f"*={setting},*/*/last.ckpt")]
    assert len(models) == 3
    return models


def layers_of(setting, kind):
    return [layer for layer in models_of(setting)[0].modules() if isinstance(layer, kind)]


def documented_table(name):
    """The table in docs/results.md whose first heading starts with the experiment's name."""
    page = (ROOT / "docs/results.md").read_text()
    lines = re.search(rf"^\| `{name}`:.*\n(\|.*\n)+", page, re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return pd.DataFrame(rows, columns=header).set_index(header[0]).astype(float)


def test_remedies(compare):
    table = compare("remedies", "variant")
    assert table.loc["sigmoid", "test/acc"] < 0.2
    assert table.loc["sigmoid", "gradient/first_layer"] < 1e-5
    assert table.drop("sigmoid")["test/acc"].min() > 0.9
    assert table.drop("sigmoid")["gradient/first_layer"].min() > 0.1


def test_initialisation(compare):
    accuracy = compare("initialisation", "model.init")["test/acc"]
    assert accuracy["zeros"] < 0.5 < 0.95 < accuracy["xavier"]


def test_spectral_radius(compare):
    table = compare("spectral_radius", "model.orthogonal")
    assert table["gradient/first_step"].is_monotonic_increasing
    assert table["gradient/first_step"][0.5] < 1e-15 < 1e6 < table["gradient/first_step"][3]
    assert 0.9 <= table["test/acc"].idxmax() <= 1.5


def test_explosion(compare):
    accuracy = compare("explosion", "variant")["test/acc"]
    assert accuracy["neither"] < 0.7 < 0.9 < accuracy.drop("neither").min()


def test_distance(compare):
    accuracy = compare("distance", "model", "data.distance")["test/acc"]
    assert accuracy["rnn", 40] < 0.2 < 0.7 < accuracy["rnn", 5]
    assert accuracy["gru", 20] > accuracy["rnn", 20] + 0.3
    assert accuracy["chrono_lstm"].min() > 0.95


def test_cells(compare):
    accuracy = compare("cells", "model.cell", "data.distance")["test/acc"].unstack()
    assert accuracy.loc["slstm"].min() > 0.95
    assert accuracy.drop("slstm")[40].max() < 0.6
    assert accuracy.drop(["lstm", "indrnn"])[10].min() > 0.95 > accuracy.loc["lstm", 10]


def test_agreement(compare):
    accuracy = compare("agreement", "model", "data.distractors")["test/acc"]
    assert accuracy["window_mlp", 4] < 0.55 < 0.99 < accuracy["window_mlp", 0]
    assert accuracy["lstm"].min() > 0.95


def test_mlp_against_cnn(compare):
    table = compare("mlp_against_cnn", "model")
    mlp = (64 + 1) * 256 + (256 + 1) * 128 + (128 + 1) * 10
    assert table["parameters"].to_dict() == {"mlp": mlp, "lenet": 61_706}
    assert table["test/acc"].min() > 0.96
    assert np.ptp(table["test/acc"]) < 0.01


def test_kernels(compare):
    table = compare("kernels", "variant")
    # The padded 32×32 image ends as 16 maps of 5×5, or of 3×3 under the wider fields.
    dense_5 = (16 * 25 + 1) * 120 + (120 + 1) * 84 + (84 + 1) * 10
    dense_3 = (16 * 9 + 1) * 120 + (120 + 1) * 84 + (84 + 1) * 10
    assert table["parameters"].to_dict() == {
        "one_5x5": 16 * (25 + 1) + 16 * (16 * 25 + 1) + dense_5,
        "two_3x3": 16 * (9 + 1) + 3 * 16 * (16 * 9 + 1) + dense_5,
        "one_7x7": 16 * (49 + 1) + 16 * (16 * 49 + 1) + dense_3,
        "three_3x3": 16 * (9 + 1) + 5 * 16 * (16 * 9 + 1) + dense_3,
    }
    accuracy = table["test/acc"]
    assert accuracy.min() > 0.96
    assert accuracy["two_3x3"] < accuracy["one_5x5"] + 0.01
    assert accuracy["three_3x3"] < accuracy["one_7x7"] + 0.01


def test_pooling(compare):
    table = compare("pooling", "model.pooling")
    for setting, kind in (("max", MaxPool2d), ("average", AvgPool2d)):
        assert list(map(type, layers_of(setting, MaxPool2d | AvgPool2d))) == [kind, kind]
    assert table.loc["max", "test/loss"] != table.loc["average", "test/loss"]
    assert table["test/acc"].min() > 0.96
    assert np.ptp(table["test/acc"]) < 2 * table["test/acc std"].max()


def test_regularisation(compare):
    table, documented = compare("regularisation", "variant"), documented_table("regularisation")
    assert list(documented.index) == list(table.index)
    for metric in documented:
        error = (documented[metric] - table[metric]).abs()
        assert (error < table[f"{metric} std"]).all(), metric
    assert np.ptp(table["test/acc"]) < 0.02
    assert np.ptp(table["test/loss"]) < table["test/loss std"].max()
    assert table["train/loss"].drop("neither").min() > 10 * table.loc["neither", "train/loss"]

    # The printed losses come from different epochs, so the gap is measured on the saved models.
    splits = DATA.build("digits", val_fraction=0.9).splits
    train, test = (splits[name].take(splits[name].rows) for name in ("train", "test"))

    def gap(variant):
        """Between the last epoch's test and training losses, both without dropout."""
        models = models_of(variant)
        return np.mean(
            [(loss(m(test[0]), test[1]) - loss(m(train[0]), train[1])).item() for m in models]
        )

    assert gap("dropout") < 0.9 * gap("neither")
    assert gap("l2") < gap("neither")
