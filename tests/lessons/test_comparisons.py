"""The conclusions that docs/results.md draws from each named comparison."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch.nn.functional import cross_entropy as loss

from handgrad.datamodules import DATA
from handgrad.storage.trained import load

pytestmark = pytest.mark.long


@pytest.fixture
def compare(handgrad):
    def call(name, *keys):
        outcome = handgrad("train", f"experiment={name}", "trainer=cpu", "run_dir=sweep")
        assert not outcome.failed, outcome.err
        assert Path("sweep/results.png").exists()
        table = pd.read_csv("sweep/results.csv", index_col=list(keys))
        assert (table["runs"] == 3).all()
        return table.rename(columns=lambda column: column.removesuffix(" mean"))

    return call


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


def test_agreement(compare):
    accuracy = compare("agreement", "model", "data.distractors")["test/acc"]
    assert accuracy["window_mlp", 4] < 0.55 < 0.99 < accuracy["window_mlp", 0]
    assert accuracy["lstm"].min() > 0.95


def test_mlp_against_cnn(compare):
    assert compare("mlp_against_cnn", "model")["test/acc"].min() > 0.96


def test_kernels(compare):
    table = compare("kernels", "variant")
    assert table["test/acc"].min() > 0.96


def test_pooling(compare):
    assert compare("pooling", "model.pooling")["test/acc"].min() > 0.96


def test_regularisation(compare):
    assert np.ptp(compare("regularisation", "variant")["test/acc"]) < 0.02
    parts = DATA.build("digits", val_fraction=0.9).parts
    train, test = (parts[name].take(parts[name].rows) for name in ("train", "test"))

    def gap(variant):
        """Between the last epoch's test and training losses, both without dropout."""
        models = [load(file).model for file in Path("sweep").glob(f"*={variant},*/*/last.ckpt")]
        return np.mean(
            [(loss(m(test[0]), test[1]) - loss(m(train[0]), train[1])).item() for m in models]
        )

    assert gap("dropout") < 0.9 * gap("neither")
    assert gap("l2") < gap("neither")
