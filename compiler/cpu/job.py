"""Hands a plan and the tensors' addresses to the time loop."""

from array import array
from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from handgrad.compiler.cpu import matrices, openmp, rows, tables, team
from handgrad.compiler.cpu.memory import workspace
from handgrad.compiler.cpu.plan import Planner
from handgrad.compiler.cpu.tables import THREAD_INTEGERS, Functions, Tables
from handgrad.compiler.schedule import Pass, Schedule
from handgrad.compiler.steps import Steps


class Job:
    """One pass over given steps, with all that is the same for each such call.

    `keeps` is whether every row has a record. `strides` are those of the outputs' gradients.
    """

    def __init__(
        self,
        schedule: Schedule,
        stages: Pass,
        steps: Steps,
        itemsize: int,
        threads: int,
        keeps: bool,
        alone: bool,
        strides: tuple[int, ...],
    ) -> None:
        sharing = team.sharing(schedule, steps, itemsize, threads, stages.is_backward, alone)
        self.plan = plan = _plan(schedule, stages, sharing, itemsize, keeps)
        groups, slices, _, sequences, chunk = sharing.team
        record_rows = steps.batch + steps.rows if keeps else groups * (sequences + chunk)
        self.records_size = record_rows * plan.record_size
        self._itemsize, self._scratch_size = itemsize, groups * slices * plan.scratch.size
        self._no_signals = bytes(8 * THREAD_INTEGERS * groups * slices)
        self._steps, self._tables = steps, Tables()
        job = tables.Job(
            plan=plan.address,
            steps=steps.count,
            starts=steps.starts_address,
            bounds=self._tables.add(team.bounds(steps, groups)),
            strides=self._tables.add([*plan.strides, *strides]),
        )
        self._job = array("q", job)

    def run(
        self,
        given: Sequence[Tensor | None],
        made: Sequence[Tensor | None],
        numbers: Sequence[float],
        records: Tensor,
        gradients: Tensor | None = None,
    ) -> bool:
        """`given` and `made` are the arrays in the order of `plan.Numbering`, after the numbers.

        The result is False if OpenMP would not start a whole team, and so nothing was done.
        """
        plan, size = self.plan, self._itemsize
        scratch, shares = workspace(records, self._scratch_size), None
        if gradients is not None:
            if plan.team.groups > 1:
                shares = workspace(records, (plan.team.groups - 1) * plan.gradients_size)
            if plan.adds:
                gradients.zero_()
                if shares is not None:
                    shares.zero_()
        # A kernel reads plain memory, so it must get a copy of a view that is laid out otherwise.
        dense = [None if x is None else x.contiguous().resolve_neg() for x in given]
        tensors = [*dense, *made, scratch, records, gradients, shares]
        *listed, scratch_at, records_at, gradients_at, shares_at = [
            0 if tensor is None else tensor.data_ptr() // size for tensor in tensors
        ]
        constants = array("f" if size == 4 else "d", numbers)
        addresses = array("q", [constants.buffer_info()[0] // size, *listed])
        signals = array("q", self._no_signals)
        lists = addresses.buffer_info()[0], signals.buffer_info()[0]
        call = self._job + array("q", (*lists, scratch_at, records_at, gradients_at, shares_at))
        openmp.run(call, plan.team.alone)
        return bool(signals[0])


job_for = lru_cache(maxsize=64)(Job)


@lru_cache(maxsize=1024)
def _plan(
    schedule: Schedule, stages: Pass, sharing: team.Sharing, itemsize: int, keeps: bool
) -> Planner:
    bits, programs = 8 * itemsize, tuple(map(rows.RowProgram.of, stages.row_stages))
    announce = None if stages.is_backward else f"a cell's float{bits} equations"
    kernels = *matrices.kernels(bits), rows.kernel(programs, bits, announce)
    functions = Functions(*kernels, *openmp.FUNCTIONS)
    return Planner(stages, schedule.step.shapes, sharing, functions, itemsize, keeps)
