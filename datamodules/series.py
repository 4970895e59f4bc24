"""The user's own time series. The earliest rows train, the next validate, and the last test."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from handgrad.datamodules.base import DATA, Data
from handgrad.datamodules.splitting import in_time
from handgrad.errors import UserError, require_positive
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.scaling import Scaler
from handgrad.inputs.series.history import Ending, Scale, carried_forward
from handgrad.inputs.series.preparation import SeriesPreparation
from handgrad.inputs.series.screening import helpful
from handgrad.inputs.series.seasons import season_of, seasonal_error
from handgrad.inputs.series.several import refuse_several_series
from handgrad.inputs.series.timeline import Grouping, Timeline, find_time, timeline
from handgrad.inputs.splits import Split, Windows
from handgrad.inputs.tables.categories import fit_levels
from handgrad.inputs.tables.column import Column
from handgrad.inputs.tables.layout import Layout
from handgrad.inputs.tables.reading import Expected, read_table
from handgrad.inputs.tables.roles import Roles, Wishes, label_role, number_role, target_column
from handgrad.inputs.tables.table import Table
from handgrad.inputs.targets import Values

USUAL_WINDOW = 96
MOST_LEVELS, MOST_WANTED_LEVELS = 32, 500  # of a column of labels; each is a number in every row


@dataclass
class Plan:
    """Where each series is cut, and how much the model reads and forecasts."""

    times: Timeline
    cuts: list[tuple[int, int, int, int]]  # a series' start, validation, test and end, in its rows
    window: int
    horizon: int

    @property
    def training_rows(self) -> np.ndarray:
        pairs = zip(self.times.spans.values(), self.cuts, strict=True)
        return np.concatenate([self.times.order[span][: cut[1]] for span, cut in pairs])


@DATA.register("series")
def load(
    path: str,
    target: str | None = None,
    *,
    horizon: int = 1,
    window: int | None = None,
    time: str | None = None,
    group: str | None = None,
    season: int | None = None,
    case: str = "auto",
    layout: Layout | None = None,
    test_fraction: float = 0.2,
    val_fraction: float = 0.1,
    **options: Any,
) -> Data:
    """`layout` is that of an earlier reading of the same file."""
    asked, wishes = FileFormat.taken_from(options), Wishes.taken_from(options)
    target = None if target is None else str(target)
    labels = [*wishes.categories, *filter(None, [group])]
    table = read_table(path, asked, Expected(target, wishes.columns, labels, layout))
    table.set_case(case)
    answer, notes = target_column(table, target), list[str]()
    groups = [table.find(group)] if group else []
    grouping = Grouping.of(table, groups[0] if groups else None)
    barred = [answer, *groups, *map(table.find, wishes.ignore)]
    if answer in groups or (time not in (None, "none") and table.find(str(time)) is answer):
        raise UserError(f"{answer.name!r} is the target, so it cannot be data.time or data.group")
    clock = find_time(table, time, barred, grouping.codes)
    times = timeline(table, clock, grouping, notes, in_training=True)
    if not group and time is None and not wishes.columns:
        refuse_several_series(table, times, clock[0] if clock else None, barred)
    plan = _plan(table, answer, times, window, horizon, test_fraction, val_fraction)

    roles = _roles(table, answer, wishes, [*groups, *clock[:1]], plan.training_rows)
    wanted = {table.find(word) for word in (*wishes.columns, *wishes.numbers, *wishes.categories)}
    if optional := [c for c in roles.numbers[1:] + roles.categories if c not in wanted]:
        _drop_idle(optional, roles, *_fit(table, roles, plan, []))
    preparation, splits = _fit(table, roles, plan, notes)
    preparation.time = clock[0].name if clock else None
    preparation.time_parts = [column.name for column in clock[1:]]
    preparation.group = groups[0].name if groups else None
    preparation.layout = table.decided_layout()
    notes += _choose_seasonal_rule(preparation, season, plan, splits["val"])
    if clock:
        preparation.endings = _endings(preparation, table, plan.times)

    task = f"{answer.name!r}: the next {horizon} from the last {plan.window}"
    if groups:
        task += f", for {len(plan.cuts):,} series by {groups[0].name!r}"
    if clock:
        task += f", in the order of {' and '.join(repr(column.name) for column in clock)}"
    else:
        task += ", in the file's order; see data.time"
    every: dict[str, Split] = dict(splits)
    return Data(every, preparation, [task, *table.summary(), *roles.summary(), *notes], **options)


def _plan(
    table: Table,
    answer: Column,
    times: Timeline,
    window: int | None,
    horizon: int,
    test_fraction: float,
    val_fraction: float,
) -> Plan:
    """Leaves out the series that are too short to have a window in each part."""
    counts = {name: span.stop - span.start for name, span in times.spans.items()}
    cuts = {name: (0, *in_time(n, test_fraction, val_fraction), n) for name, n in counts.items()}
    if window is None:
        window = max(1, min(USUAL_WINDOW, int(np.median([cut[1] for cut in cuts.values()])) // 4))
    require_positive(**{"data.horizon": horizon, "data.window": window})
    spans = {}
    for name, (_, val, test, end) in cuts.items():
        rows = times.order[times.spans[name]]
        if val < window + horizon + 1 or min(test - val, end - test) < horizon:
            table.account.leave_out("in series that are too short", table.lines[rows])
        elif np.isnan(answer.numbers[rows[:val]]).all():
            table.account.leave_out("in series with no target to train on", table.lines[rows])
        else:
            spans[name] = times.spans[name]
    if not spans:
        _, val, test, end = max(cuts.values())
        if "in series that are too short" not in table.account.left_out:
            raise UserError(f"{table.source}: {answer.name!r} is empty in the training rows")
        raise UserError(
            f"{table.source} has {end} rows in a series, too few for data.window={window} and "
            f"data.horizon={horizon} in parts of {val}, {test - val} and {end - test}: lower them"
        )
    times.spans = spans
    return Plan(times, [cuts[name] for name in spans], window, horizon)


def _roles(
    table: Table, answer: Column, wishes: Wishes, taken: list[Column], train: np.ndarray
) -> Roles:
    roles = Roles([answer])
    numbers, categories = (
        {*map(table.find, words)} for words in (wishes.numbers, wishes.categories)
    )
    for column in wishes.candidates(table, [answer, *taken]):
        is_wanted = bool(wishes.columns) or column in numbers or column in categories
        if column in numbers or (column.kind == "number" and column not in categories):
            role = number_role(column, train, is_wanted)
        elif column.kind == "date" and not is_wanted:
            role = "dates"
        else:
            role = "category" if is_wanted else label_role(column, train)
        if role in ("category", "varied"):
            count = len(column.labels.names)
            if is_wanted and count > MOST_WANTED_LEVELS:
                raise UserError(
                    f"{table.source}: {column.name!r} has {count:,} different labels, over the "
                    f"limit of {MOST_WANTED_LEVELS} for a series: leave it out"
                )
            few = is_wanted or (role == "category" and count <= MOST_LEVELS)
            role = "category" if few else "many labels; see data.categories"
        if role == "number":
            roles.numbers.append(column)
        elif role == "category":
            roles.categories.append(column)
        else:
            roles.unused[column.name] = role
    return roles


def _fit(
    table: Table, roles: Roles, plan: Plan, notes: list[str]
) -> tuple[SeriesPreparation, dict[str, Windows]]:
    count, horizon = len(roles.numbers), plan.horizon
    preparation = SeriesPreparation(
        columns=[column.name for column in roles.numbers],
        time=None,
        scaler=Scaler([0.0] * count, [1.0] * count),
        window=plan.window,
        past_change=1.0,
        targets=Values(Scaler([0.0] * horizon, [1.0] * horizon)),
        categories=[column.name for column in roles.categories],
        category_levels=[fit_levels(column, plan.training_rows) for column in roles.categories],
    )
    found = preparation.series(table, plan.times, notes)
    scales = [
        Scale.fit(series.name, series.values[: cut[1], :count], plan.window, horizon)
        for series, cut in zip(found, plan.cuts, strict=True)
    ]
    if found[0].name:
        preparation.scales = scales
    else:
        preparation.scaler, preparation.past_change = scales[0].scaler, scales[0].past_change
        preparation.targets.scaler.std = [scales[0].future_change] * horizon
    whole, splits = preparation.windows(found, scales), {}
    for place, name in enumerate(("train", "val", "test")):
        spans = [(cut[place], cut[place + 1]) for cut in plan.cuts]
        splits[name] = preparation.between(whole, spans, table.source)
    return preparation, splits


def _drop_idle(
    optional: list[Column], roles: Roles, every: SeriesPreparation, splits: dict[str, Windows]
) -> None:
    """`every` and `parts` are fitted with all of the roles' columns."""
    widths = [1] * len(every.columns) + [len(levels) for levels in every.category_levels]
    edges = pairwise(accumulate(widths, initial=0))
    places = dict(zip(roles.numbers + roles.categories, edges, strict=True))
    verdicts = helpful(splits["train"], splits["val"], [slice(*places[c]) for c in optional])
    for column, helps in zip(optional, verdicts, strict=True):
        if not helps:
            (roles.numbers if column in roles.numbers else roles.categories).remove(column)
            roles.unused[column.name] = "no gain on validation; see data.columns"


def _choose_seasonal_rule(
    preparation: SeriesPreparation, asked: int | None, plan: Plan, val: Windows
) -> list[str]:
    """The better of the two rules on the validation rows, and a note that names it."""
    season = season_of(plan.times) if asked is None else asked
    if season is None:
        return []
    require_positive(**{"data.season": season})
    if season >= max(cut[1] for cut in plan.cuts):
        return [f"no seasonal baseline: the training rows span no season of {season} steps"]
    preparation.season = season
    preparation.season_has_trend = seasonal_error(val, season, True) < seasonal_error(
        val, season, False
    )
    rule = "y[t−1] + y[t−s] − y[t−s−1]" if preparation.season_has_trend else "y[t−s]"
    return [f"the seasonal baseline is {rule}, with data.season={season}"]


def _endings(preparation: SeriesPreparation, table: Table, times: Timeline) -> list[Ending]:
    count, endings = max(preparation.window, (preparation.season or 0) + 1, 3), []
    for name, moments, values, _ in preparation.series(table, times, []):
        filled = carried_forward(values, [np.nan] * values.shape[1])
        endings.append(Ending(name, moments[-count:].tolist(), filled[-count:].tolist()))
    return endings
