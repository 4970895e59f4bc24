"""The seasonal baseline: forecasts that repeat the season before. Its length s is in steps."""

import numpy as np

from handgrad.inputs.series.timeline import Timeline
from handgrad.inputs.splits import Windows
from handgrad.inputs.tables.dates import DAY

LONGEST = 2000


def season_of(times: Timeline) -> int | None:
    """A day of hours or minutes, a week of days, or a year of weeks, months or quarters."""
    gaps = np.concatenate([np.diff(times.times[span]) for span in times.spans.values()])
    if not times.are_dates or not gaps.size or (step := float(np.median(gaps))) <= 0:
        return None
    if step == DAY:
        weekdays = (times.times // DAY + 3) % 7  # Monday is 0
        return 7 if (weekdays >= 5).any() else 5
    cycles = (DAY, 3600, 60) if step < DAY else (365.25 * DAY,)
    lengths = [round(cycle / step) for cycle in cycles]
    return next((length for length in lengths if 2 <= length <= LONGEST), None)


def seasonal_error(split: Windows, s: int, with_trend: bool) -> float:
    """The mean absolute error of y[t−s], or with the trend, of y[t−1] + y[t−s] − y[t−s−1]."""
    y, t = split.values[:, 0].numpy(), split.rows.numpy()
    has_history = t - s - 1 >= split.first_rows()  # without it, the last value stands in
    total, count = 0.0, 0
    for ahead in range(split.horizon):
        seasons = ahead // s + 1  # further ahead, the rule is applied to its own forecasts
        forecast = y[np.maximum(t + ahead - seasons * s, 0)]
        if with_trend:
            forecast = forecast + seasons * (y[t - 1] - y[np.maximum(t - 1 - s, 0)])
        errors = np.abs(np.where(has_history, forecast, y[t - 1]) - split.truth.numpy()[t + ahead])
        total += np.nansum(errors)
        count += int(np.isfinite(errors).sum())
    return float(total / count)
