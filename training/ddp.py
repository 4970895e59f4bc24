"""Lets the processes that train one run under DDP agree with each other.

Each process has a rank, counted from 0. Only rank 0 writes files. If any rank fails, every rank
raises the same error. In a run with a single process, these functions just do the work.
"""

import atexit
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import distributed

from handgrad.errors import UserError

T = TypeVar("T")


class Environment(LightningEnvironment):
    """Reads torchrun's variables, whatever started the processes."""

    def teardown(self) -> None:
        """Lightning's own deletes WORLD_SIZE, which a sweep's next job needs."""


def join() -> None:
    """Connect to the other processes, if torchrun's variables name any. Later calls do nothing."""
    processes = int(os.environ.get("WORLD_SIZE", 1))
    if processes <= 1 or distributed.is_initialized():
        return
    if os.environ["RANK"] == "0":
        print(f"Waiting for all {processes} processes", file=sys.stderr, flush=True)
    has_gpus = torch.cuda.is_available() and distributed.is_nccl_available()
    try:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo")
    except (RuntimeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"the processes could not meet: {cause}") from error
    atexit.register(_leave)


def _leave() -> None:
    # Gloo's threads abort the process if they still hold a tensor while Python shuts down.
    time.sleep(0.2)
    if distributed.is_initialized():
        distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Each process's value, in every process."""
    values: list[Any] = [value] * size()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def largest(number: int) -> int:
    """The largest of the processes' numbers, in every process."""
    if size() == 1:
        return number
    shared = torch.tensor(number)
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return int(shared)


def on_every_rank(work: Callable[[], T]) -> T:
    """Every rank does the work. A `UserError` in one is raised in all, so none is left waiting."""
    if size() == 1:
        return work()
    result: Any = None
    my_message = None
    try:
        result = work()
    except UserError as error:
        my_message = str(error)
    for message in gather(my_message):
        if message:
            raise UserError(message)
    return result


def on_rank_zero(work: Callable[[], T]) -> T:
    """Only rank 0 does the work, and every rank gets its result or its `UserError`."""
    result: list[Any] = [on_every_rank(lambda: work() if rank() == 0 else None)]
    if size() > 1:
        distributed.broadcast_object_list(result)
    return result[0]
