"""Which of a series' other columns are worth reading.

A network soon uses idle columns to recognise its training windows, and then forecasts worse than
repeating the last value. So a column must first help a linear forecast on the validation rows.
"""

from collections.abc import Sequence

import numpy as np

from handgrad.readers.columns import Column
from handgrad.storage.preparation.series import carried_forward

GAIN = 0.03  # the share of the squared error that a column must remove
MOST_WINDOWS, MOST_LAGS, MOST_HORIZONS = 4000, 96, 16


def idle_columns(
    columns: Sequence[Column], order: np.ndarray, val: int, window: int, horizon: int
) -> list[Column]:
    """The target is columns[0]. `order` has the training rows, then from `val` the validation's."""
    lags = np.arange(1, min(window, MOST_LAGS) + 1)
    ahead = np.unique(np.linspace(0, horizon - 1, MOST_HORIZONS).astype(int))
    spans = (window, val - horizon), (val, len(order) - horizon)
    fit, check = (np.unique(np.linspace(*span, MOST_WINDOWS).astype(int)) for span in spans)
    times = np.concatenate([fit, check])[:, None]

    def filled(column: Column) -> np.ndarray:
        values = column.numbers[order]
        return carried_forward(values[:, None], [float(np.nanmean(values[:val]))])[:, 0]

    target = filled(columns[0])
    own, y = (target[times + shift] - target[times - 1] for shift in (-lags, ahead))

    def error(x: np.ndarray) -> float:  # of ridge regression
        x = (x - x[: len(fit)].mean(0)) / x[: len(fit)].std(0).clip(1e-12)
        A, mean = x[: len(fit)], y[: len(fit)].mean(0)
        W = np.linalg.solve(A.T @ A + np.eye(x.shape[1]), A.T @ (y[: len(fit)] - mean))
        return float(np.mean((x[len(fit) :] @ W + mean - y[len(fit) :]) ** 2))

    needed = (1 - GAIN) * error(own)
    return [c for c in columns[1:] if not error(np.hstack([own, filled(c)[times - lags]])) < needed]
