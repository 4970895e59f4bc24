"""The processes that train one run together. Alone, a process is a team of one."""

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
    """Meet the others, if torchrun's variables name any. Later calls do nothing."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized():
        if os.environ["RANK"] == "0":
            print(
                f"Waiting for all {os.environ['WORLD_SIZE']} processes", file=sys.stderr, flush=True
            )
        gpus = torch.cuda.is_available() and distributed.is_nccl_available()
        try:
            distributed.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo")
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"the processes could not meet: {str(error).splitlines()[0]}"
            ) from error
        atexit.register(_leave)


def _leave() -> None:
    """Gloo's threads abort the process if they still hold a tensor while Python shuts down."""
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
    if size() == 1:
        return number
    distributed.all_reduce(shared := torch.tensor(number), distributed.ReduceOp.MAX)
    return int(shared)


def each(work: Callable[[], T]) -> T:
    """Every process does the work. If it fails in one, it fails in all, so that none waits."""
    if size() == 1:
        return work()
    result: Any = None
    try:
        result, mistake = work(), None
    except UserError as error:
        mistake = str(error)
    if mistake := next(filter(None, gather(mistake)), None):
        raise UserError(mistake)
    return result


def first(work: Callable[[], T]) -> T:
    """The first process does the work, and all get its result or its error."""
    result: list[Any] = [each(lambda: work() if rank() == 0 else None)]
    if size() > 1:
        distributed.broadcast_object_list(result)
    return result[0]
