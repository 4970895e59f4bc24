"""scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak, 1998)."""

from typing import Any

import numpy as np
import torch

from handgrad.datamodules.base import DATA
from handgrad.datamodules.splitting import hold_out
from handgrad.datamodules.tensors import Examples, TensorData


@DATA.register("digits")
def digits(**options: Any) -> TensorData:
    from sklearn.datasets import load_digits

    bunch = load_digits()
    x, y = torch.from_numpy(bunch.images)[:, None].byte(), torch.from_numpy(bunch.target)
    # The fraction and the seed are fixed, so that no setting changes the test set.
    splits = hold_out(np.arange(len(x)), fraction=0.2, seed=0, key="test_fraction")
    train, test = (Examples(x[rows], y[rows]) for rows in splits)
    return TensorData(train, test, list("0123456789"), white=16, **options)
