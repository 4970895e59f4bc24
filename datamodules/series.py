"""The user's own time series. The earliest rows train, the next validate, and the latest test."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from handgrad.datamodules.base import DATA, Data
from handgrad.datamodules.roles import Roles, target_column
from handgrad.datamodules.screening import idle_columns
from handgrad.datamodules.splits import in_time
from handgrad.errors import UserError, require_positive
from handgrad.readers.files import Spelling
from handgrad.readers.table import name_key, read_table
from handgrad.readers.timeline import find_time, timeline
from handgrad.storage.parts import Part
from handgrad.storage.preparation.scaling import Scaler
from handgrad.storage.preparation.series import SeriesPreparation, carried_forward
from handgrad.storage.preparation.targets import Values

USUAL_WINDOW = 96


@DATA.register("series")
def load(
    path: str, target: str | None = None, *, horizon: int = 1, window: int | None = None,
    time: str | None = None, columns: Sequence[str] = (), ignore: Sequence[str] = (),
    encoding: str = "utf-8", decimal: str | None = None, date_order: str | None = None,
    test_fraction: float = 0.2, val_fraction: float = 0.1, **options: Any,
) -> Data:  # fmt: skip
    table = read_table(path, Spelling(encoding, decimal, date_order), [target] if target else [])
    answer, notes = target_column(table, target), table.notes
    time = None if time == "none" else table.column(time).name if time else find_time(table)
    times = timeline(table, time, notes)
    count = len(times.order)
    val, test = in_time(count, test_fraction, val_fraction)
    window = max(1, min(USUAL_WINDOW, val // 4)) if window is None else window
    require_positive(**{"data.horizon": horizon, "data.window": window})
    if val < window + horizon + 1 or min(test - val, count - test) < horizon:
        raise UserError(
            f"{path} has {count} rows, too few for data.window={window} and data.horizon={horizon} "
            f"in parts of {val}, {test - val} and {count - test}: lower them"
        )

    roles, train = Roles([answer]), times.order[:val]
    if np.isnan(answer.numbers[train]).all():
        raise UserError(f"{path}: the column {answer.name!r} is empty in the training rows")
    chosen = [table.column(name) for name in columns] or table.columns
    left_out = [answer, *map(table.column, [*ignore, *filter(None, [time])])]
    for column in sorted(chosen, key=lambda column: name_key(column.name)):
        if column in left_out:
            continue
        if (not columns and column.kind != "number") or np.isnan(column.numbers[train]).all():
            roles.unused[column.name] = "no numbers"
        elif (
            not columns
            and (np.abs(np.diff(column.numbers)) == 1).all()
            and np.ptp(column.numbers) > 1
        ):
            roles.unused[column.name] = "it numbers the rows"
        else:
            roles.numbers.append(column)

    if not columns:
        for column in idle_columns(roles.numbers, times.order[:test], val, window, horizon):
            roles.numbers.remove(column)
            roles.unused[column.name] = "no gain on validation; see data.columns"

    known = np.stack([column.numbers[train] for column in roles.numbers], axis=1)
    spread = np.where(
        np.nanmax(known, axis=0) > np.nanmin(known, axis=0), np.nanstd(known, axis=0), 1
    )
    scaler = Scaler(np.nanmean(known, axis=0).tolist(), spread.tolist())
    y = carried_forward(known[:, :1], scaler.mean[:1])[:, 0]
    targets = Values(Scaler([0.0] * horizon, [_usual_change(y, horizon)] * horizon))
    names = [column.name for column in roles.numbers]
    preparation = SeriesPreparation(names, time, scaler, window, _usual_change(y, window), targets)
    whole = preparation.part(table, times, notes)
    spans = {"train": (0, val), "val": (val, test), "test": (test, count)}
    parts: dict[str, Part] = {
        name: preparation.between(whole, *span, path) for name, span in spans.items()
    }
    task = f"{answer.name!r}: the next {horizon} from the last {window}" + (
        f", by {time!r}" if time else ""
    )
    return Data(parts, preparation, [task, *roles.summary(), *notes], **options)


def _usual_change(y: np.ndarray, steps: int) -> float:
    """The root mean square of y's change over 1 to `steps` steps."""
    lags = np.unique(np.linspace(1, steps, 16).astype(int))
    return float(np.sqrt(np.mean([np.mean((y[lag:] - y[:-lag]) ** 2) for lag in lags]))) or 1.0
