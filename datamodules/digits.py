"""scikit-learn's copy of the UCI optical digits (Alpaydin and Kaynak, 1998)."""

from typing import Any

import torch

from handgrad.datamodules.tensors import DATA, Examples, TensorData


@DATA.register("digits")
def digits(**options: Any) -> TensorData:
    from sklearn.datasets import load_digits

    bunch = load_digits()
    everything = Examples(torch.from_numpy(bunch.images)[:, None], torch.from_numpy(bunch.target))
    train, test = everything.split(0.2, seed=0)  # no setting moves the test set
    return TensorData(train, test, [str(digit) for digit in bunch.target_names], **options)
