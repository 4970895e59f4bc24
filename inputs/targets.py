"""What a model predicts: one of some classes, or values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from handgrad.errors import UserError, unknown
from handgrad.inputs.labels import Labels, any_case, places_among
from handgrad.inputs.preparation import Columns, Place
from handgrad.inputs.scaling import Scaler
from handgrad.inputs.stored import Stored

TASKS = ("auto", "classification", "regression")
MOST_CLASSES = 10_000
FEW = 20  # whole numbers with no more different values than this are taken for classes


def infer_task(asked: str, values: np.ndarray, most: int = FEW) -> str:
    """For targets that are numbers."""
    if asked not in TASKS:
        raise unknown("data.task", asked, TASKS)
    if asked != "auto":
        return asked
    distinct = np.unique(values[values == values])
    few = len(distinct) <= min(most, values.size // 2) and (distinct % 1 == 0).all()
    return "classification" if few else "regression"


def in_order(names: Sequence[str]) -> list[str]:
    """Whole numbers by their size, and then the rest whatever their case."""
    whole = re.compile(r"[+-]?\d{1,18}").fullmatch
    return sorted(names, key=lambda n: (0, int(k), n) if whole(k := any_case(n)) else (1, k, n))


@dataclass
class Classes(Stored, kind="classes"):
    names: list[str]
    commonest: int = 0  # in training: the best constant guess
    task = "classification"

    @staticmethod
    def of(labels: Labels, what: str) -> "Classes":
        if len(labels.names) < 2:
            found = f"only {labels.names[0]!r}" if labels.names else "no label"
            raise UserError(f"{what} has {found}, and classification needs two classes or more")
        if len(labels.names) > min(MOST_CLASSES, 0.9 * (labels.codes >= 0).sum()):
            raise UserError(
                f"{what} has {len(labels.names):,} different labels: classes must repeat, "
                f"and number {MOST_CLASSES:,} at most"
            )
        return Classes(in_order(labels.names))

    @property
    def size(self) -> int:
        return len(self.names)

    def summary(self, asked: str = "classification") -> str:
        names = ", ".join(self.names[:12]) + (", ..." if self.names[12:] else "")
        other = (
            "; data.task=regression would predict a value"
            if asked == "auto" and self.numbered
            else ""
        )
        return f"classification into {self.size} classes ({names}){other}"

    @property
    def numbered(self) -> bool:
        return all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name) for name in self.names)

    def fit(self, y: Tensor) -> None:
        self.commonest = int(y[y >= 0].bincount().argmax())

    def encode(self, labels: Labels, place: Place) -> Tensor:
        """Class numbers, with −1 where the label is missing."""
        codes = places_among(self.names, labels.names)
        if None in codes:
            first = codes.index(None)
            raise UserError(
                f"{place(int((labels.codes == first).argmax()))}: the model was not trained on "
                f"the label {labels.names[first]!r}; it knows {', '.join(self.names[:20])}"
            )
        return torch.tensor([*codes, -1])[torch.from_numpy(labels.codes)]

    def decode(self, scores: Tensor) -> Columns:
        p = scores.softmax(dim=1).numpy()
        names = list(map(int, self.names)) if self.numbered else self.names
        columns = {"prediction": [names[best] for best in p.argmax(axis=1)]}
        return columns | {f"p({name})": p[:, place] for place, name in enumerate(self.names)}


@dataclass
class Values(Stored, kind="values"):
    """The model learns them scaled."""

    scaler: Scaler
    usual: list[float] | None = None  # their mean as the model sees them, if it is not zero
    task = "regression"

    @property
    def size(self) -> int:
        return len(self.scaler.mean)

    def summary(self, asked: str = "regression") -> str:
        return "regression" + (
            "; data.task=classification would take each value for a class"
            if asked == "auto"
            else ""
        )

    def fit(self, y: Tensor) -> None:
        self.usual = y.flatten(0, -2).double().nanmean(dim=0).tolist()

    def decode(self, output: Tensor) -> Columns:
        values = output.double().numpy() * self.scaler.std + self.scaler.mean
        if self.size == 1:
            return {"prediction": values[:, 0]}
        return {f"prediction[{place}]": column for place, column in enumerate(values.T)}
