"""Examples that are already tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from handgrad.datamodules.base import Data
from handgrad.datamodules.splitting import hold_out
from handgrad.inputs.arrays.preparation import ArrayPreparation
from handgrad.inputs.scaling import Scaler
from handgrad.inputs.splits import Dense, Split
from handgrad.inputs.targets import Classes, Values


class Examples(NamedTuple):
    """`x` is (examples, *shape of one).

    `y` holds class numbers, (examples,), or values, (examples, targets). If every step of a
    sequence has a target, `y` has a dimension for the steps after the one for the examples.
    """

    x: Tensor
    y: Tensor


class TensorData(Data):
    """Holds out validation examples from `train`, and normalises x by the examples that remain.

    `classes` names the labels of a classification task. Without it, the task is regression.
    `white` is a white pixel's value, if the examples are pictures.
    """

    def __init__(
        self,
        train: Examples,
        test: Examples,
        classes: Sequence[str] | None = None,
        *,
        white: float | None = None,
        val_fraction: float = 0.1,
        split_seed: int = 0,
        **options: Any,
    ) -> None:
        rest, held = hold_out(np.arange(len(train.x)), val_fraction, split_seed, "val_fraction")
        scaler = Scaler.fit(train.x, torch.from_numpy(rest))
        targets: Classes | Values
        if classes is None:
            targets = Values(Scaler([0.0] * train.y.shape[-1], [1.0] * train.y.shape[-1]))
        else:
            targets = Classes(list(classes))
        targets.fit(train.y[rest])
        every_step = train.y.dim() == (2 if classes else 3)
        preparation = ArrayPreparation(
            list(train.x.shape[1:]), scaler, targets, False, every_step, white
        )
        train_and_val = Dense(rows=torch.arange(len(train.x)), x=train.x, y=train.y, scale=scaler)
        splits: dict[str, Split] = {
            "train": train_and_val.only(rest),
            "val": train_and_val.only(held),
            "test": Dense(rows=torch.arange(len(test.x)), x=test.x, y=test.y, scale=scaler),
        }
        super().__init__(splits, preparation, **options)
