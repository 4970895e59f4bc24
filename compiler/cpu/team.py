"""How a call is shared among threads, and into chunks of how many rows."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from handgrad.compiler.cpu.machine import CACHED_WEIGHTS
from handgrad.compiler.cpu.tables import Team
from handgrad.compiler.graph import REDUCTIONS, Value, in_order
from handgrad.compiler.schedule import Pass, Schedule
from handgrad.compiler.stages import Phase, ProductStage
from handgrad.compiler.steps import Steps

SMALL_JOB = 1 << 20  # fewer multiplications than this do not repay waking a second thread
LEAST_SLICE = 48 << 10  # with fewer bytes for each product, threads spend the step waiting
LEAST_GROUP = 6  # with fewer sequences each, threads spend the step loading weights
FEW_STEPS = 2  # for no more steps than this, laying out all weights at once gains nothing


class Sharing(NamedTuple):
    team: Team
    holds_loop_weights: bool  # whether they are laid out once, or piece by piece
    holds_other_weights: bool


class _Load(NamedTuple):
    """A step's work for one example."""

    operations: int
    weights: int
    loop_weights: int
    meetings: int  # in a step, or 0 if slices cannot share it


def sharing(
    schedule: Schedule, steps: Steps, itemsize: int, threads: int, is_backward: bool, alone: bool
) -> Sharing:
    """Both passes get the same groups, since those decide the order of the records."""
    load, rows = _load(schedule), steps.rows
    groups, slices = _groups_and_slices(load, steps, itemsize, threads)
    slices = 1 if alone else slices
    large = load.weights * itemsize // slices > CACHED_WEIGHTS
    sequences = -(-steps.batch // groups) if steps.equal else steps.batch
    # Large weights come from memory for every chunk, so they need more rows to repay that.
    chunk = min((512 if is_backward else 256) if large else 96, max(rows // groups // 4, 24), rows)
    chunk = max(chunk // sequences, 1) * sequences
    team = Team(groups, slices, alone or groups * slices == 1, sequences, chunk)
    return Sharing(team, steps.count > FEW_STEPS, not large and chunk < rows)


def _groups_and_slices(load: _Load, steps: Steps, itemsize: int, threads: int) -> tuple[int, int]:
    if steps.rows * load.operations < SMALL_JOB:
        return 1, 1
    weights = load.loop_weights * itemsize
    most_slices = min(threads, weights // LEAST_SLICE // load.meetings) if load.meetings else 1
    if most_slices <= 1:
        return min(threads, steps.batch), 1
    slices = min(most_slices, -(-weights // CACHED_WEIGHTS))
    groups = max(1, min(threads // slices, steps.batch // LEAST_GROUP))
    return groups, min(most_slices, threads // groups)


@lru_cache(maxsize=256)
def _load(schedule: Schedule) -> _Load:
    forward = schedule.forward
    in_loop = [stage for stage in forward.phases[Phase.LOOP] if isinstance(stage, ProductStage)]
    weights = sum(prod(stage.shape) for stage in forward.products)
    # An element-wise operation costs about as much as two multiplications inside a product.
    along_rows = sum(2 * stage.width * len(stage.values) for stage in forward.row_stages)
    meetings = len(in_loop) if can_be_sliced(schedule) else 0
    return _Load(weights + along_rows, weights, sum(prod(s.shape) for s in in_loop), meetings)


def can_be_sliced(schedule: Schedule) -> bool:
    """Whether only products mix a row's columns, and each is cut into pieces of one width."""
    values = in_order(schedule.step.results)
    for value in values:
        repeats = value.is_element_wise and any(0 < x.width < value.width for x in value.operands)
        if repeats or value.operation in REDUCTIONS:
            return False
    runs = piece_widths(schedule.forward)
    for piece in (value for value in values if value.operation == "slice"):
        whole = piece.operands[0]
        if piece.width != runs[whole] or piece.detail % piece.width or whole.width % piece.width:
            return False
    return True


def piece_widths(stages: Pass) -> dict[Value, int]:
    """The width of the pieces in which each product's result, or its gradient, is used."""
    if stages.is_backward:
        joins = [slot.whole for slot in stages.slots if slot.whole.operation == "join"]
        return {join: min(piece.width for piece in join.operands) for join in joins}
    widths = {stage.value: stage.value.width for stage in stages.products}
    for stage in stages.row_stages:
        widths |= {x.operands[0]: x.width for x in stage.reads if x.operation == "slice"}
    for value, _ in stages.results.values():
        if value.operation == "slice":
            widths[value.operands[0]] = value.width
    return widths


def bounds(steps: Steps, groups: int) -> list[int]:
    """Each group's first sequence, so that all have about as many rows, and at least one."""
    if steps.equal or groups == 1:
        return [steps.batch * group // groups for group in range(groups + 1)]
    rows = np.cumsum(steps.lengths)
    even = np.searchsorted(rows, rows[-1] * np.arange(1, groups) / groups) + 1
    found = [0]
    for later_groups, bound in zip(range(groups - 1, 0, -1), even.tolist(), strict=True):
        found.append(min(max(bound, found[-1] + 1), steps.batch - later_groups))
    return [*found, steps.batch]
