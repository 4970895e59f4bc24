"""One series: its rows in order, its scale, and the end of it that a trained run remembers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from handgrad.inputs.scaling import Scaler
from handgrad.inputs.stored import Stored


def carried_forward(values: np.ndarray, fills: list[float]) -> np.ndarray:
    """A missing value repeats the one before it, never a later one. At the start it is the fill."""
    if not np.isnan(values).any():
        return values.copy()
    values = np.vstack([fills, values])
    latest = np.where(np.isnan(values), 0, np.arange(len(values))[:, None])
    return np.take_along_axis(values, np.maximum.accumulate(latest), axis=0)[1:]


def usual_change(y: np.ndarray, steps: int) -> float:
    """The root mean square of y's change over 1 to `steps` steps."""
    lags = np.unique(np.linspace(1, min(steps, len(y) - 1), 16).astype(int))
    squares = [np.mean((y[lag:] - y[:-lag]) ** 2) for lag in lags if lag > 0]
    return float(np.sqrt(np.mean(squares or [0]))) or 1.0


class Series(NamedTuple):
    name: str  # its group's, or ""
    times: np.ndarray
    values: np.ndarray  # (rows, features): the target, other numbers, then one-hot labels
    remembered: int = 0  # how many of the first rows come from the training file


@dataclass
class Scale(Stored, kind="scale"):
    name: str
    scaler: Scaler  # of the number columns; its means also fill their missing first cells
    past_change: float  # the usual sizes of the target's changes, within a window
    future_change: float  # and within the horizon

    @staticmethod
    def fit(name: str, numbers: np.ndarray, window: int, horizon: int) -> "Scale":
        known = numbers.copy()
        known[:, np.isnan(known).all(axis=0)] = 0
        varies = np.nanmax(known, axis=0) > np.nanmin(known, axis=0)
        spread = np.where(varies, np.nanstd(known, axis=0), 1)
        scaler = Scaler(np.nanmean(known, axis=0).tolist(), spread.tolist())
        y = carried_forward(known[:, :1], scaler.mean[:1])[:, 0]
        return Scale(name, scaler, usual_change(y, window), usual_change(y, horizon))


@dataclass
class Ending(Stored, kind="ending"):
    """The last rows of a series in the training file."""

    name: str
    times: list[float]
    values: list[list[float]]

    def before(self, new: Series) -> Series:
        """The new series with these rows in front, if it goes on from them without a gap."""
        times = np.array(self.times)
        earlier = times < new.times[0]
        if len(times) < 2 or not earlier.any():
            return new
        # A weekend is a gap like any other, and a month has up to a tenth more days than another.
        if new.times[0] - times[earlier][-1] > 1.2 * np.diff(times).max():
            return new
        return Series(
            new.name,
            np.concatenate([times[earlier], new.times]),
            np.concatenate([np.array(self.values)[earlier], new.values]),
            remembered=int(earlier.sum()),
        )
