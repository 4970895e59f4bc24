"""Which of a series' other columns are worth reading.

A network soon uses idle columns to recognise its training windows, and then forecasts worse than
repeating the last value. So a column must first help a linear forecast on the validation rows.
"""

import numpy as np

from handgrad.inputs.splits import Windows

GAIN = 0.03  # the share of the squared error that a column must remove
MOST_WINDOWS, MOST_LAGS, MOST_HORIZONS = 4000, 96, 16


def helpful(train: Windows, val: Windows, features: list[slice]) -> list[bool]:
    """For each column, given as its place among the windows' features."""
    lags = np.arange(1, min(train.window, MOST_LAGS) + 1)
    ahead = np.unique(np.linspace(0, train.horizon - 1, MOST_HORIZONS).astype(int))
    fit, check = (_spread(split.rows.numpy()) for split in (train, val))
    times, values = np.concatenate([fit, check])[:, None], train.values.numpy()
    target, unit = values[:, 0], train.usual_changes.numpy()[times[:, 0], 1:]
    own, y = ((target[times + shift] - target[times - 1]) / unit for shift in (-lags, ahead))

    def error(x: np.ndarray) -> float:  # of ridge regression
        spread = x[: len(fit)].std(0)
        x = (x - x[: len(fit)].mean(0)) / np.where(spread > 1e-12, spread, 1)
        A, mean = x[: len(fit)], y[: len(fit)].mean(0)
        W = np.linalg.solve(A.T @ A + np.eye(x.shape[1]), A.T @ (y[: len(fit)] - mean))
        return float(np.mean((x[len(fit) :] @ W + mean - y[len(fit) :]) ** 2))

    needed, verdicts = (1 - GAIN) * error(own), []
    for place in features:
        width = place.stop - place.start
        recent = lags if width == 1 else lags[: max(1, min(MOST_LAGS, len(fit) // 20) // width)]
        past = values[times - recent, place].reshape(len(times), -1)
        verdicts.append(error(np.hstack([own, past])) < needed)
    return verdicts


def _spread(rows: np.ndarray) -> np.ndarray:
    return rows[np.unique(np.linspace(0, len(rows) - 1, MOST_WINDOWS).astype(int))]
