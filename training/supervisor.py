"""Starts a run's worker processes on this machine, and watches them until they end.

The libraries' launchers do not fit. Lightning's would run the whole command line again in each
process, including any sweep. torch's elastic launcher logs its own lines about every failure,
imports torch in the supervisor too, and leaves its signal handlers behind.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

from handgrad.conf.schema import TrainerConfig
from handgrad.errors import UserError
from handgrad.training.cluster import Placement

SECONDS_TO_FAIL = 3  # how long the other workers get to end by themselves once one has failed
SECONDS_TO_SAVE = 30  # the same, once one has saved the run and exited because of a signal
STOPPED_STATUSES = (128 + signal.SIGINT, 128 + signal.SIGTERM)
KILLED_STATUS = -9  # SIGKILL, which Linux sends when memory runs out; Windows has no name for it

Worker = subprocess.Popen[bytes]


def supervise(request: object, trainer: TrainerConfig) -> None:
    """Carry out a `RunRequest` in worker processes. None is left when this returns or raises."""
    environments = _worker_environments(trainer)
    workers: list[Worker] = []
    with TemporaryDirectory(prefix="handgrad-") as folder, _signals_forwarded(workers) as received:
        error_file = Path(folder, "error.txt")
        try:
            for environment in environments:
                workers.append(_start_worker(environment, error_file))
                _send(request, workers[-1])
            status = _wait(workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.communicate()
        message = _first_line(error_file)
    if received:
        sys.exit(128 + received[0])
    if status in STOPPED_STATUSES:
        sys.exit(status)
    if status != 0:
        raise UserError(message or _describe_failure(status))


def _worker_environments(trainer: TrainerConfig) -> list[dict[str, str]]:
    """The environment variables of each worker, as torchrun would set them."""
    shared = dict(os.environ)
    shared.setdefault("OMP_NUM_THREADS", str(max(1, _count_cores() // trainer.devices)))
    if trainer.num_nodes > 1:
        if not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= shared.keys():
            raise UserError(
                "several machines need torchrun, srun, or MASTER_ADDR, MASTER_PORT and NODE_RANK"
            )
        node = int(shared["NODE_RANK"])
    else:
        node = 0
        shared.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(_free_port()))
    return [
        shared | Placement(node, trainer.num_nodes, local_rank, trainer.devices).variables()
        for local_rank in range(trainer.devices)
    ]


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _start_worker(environment: dict[str, str], error_file: Path) -> Worker:
    # In a session of its own, a worker gets Ctrl-C once, from the supervisor, and not also from
    # the terminal. Windows has no sessions, and ignores the option.
    command = [sys.executable, "-P", "-m", "handgrad.training.worker", str(error_file)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)


def _send(request: object, worker: Worker) -> None:
    """The pipe stays open afterwards, because a worker ends as soon as its pipe closes."""
    assert worker.stdin is not None
    pickle.dump(request, worker.stdin)
    worker.stdin.flush()


@contextmanager
def _signals_forwarded(workers: list[Worker]) -> Iterator[list[int]]:
    """Pass the first Ctrl-C or SIGTERM on to the workers, and kill them on a second one.

    This yields the list that collects the signals' numbers.
    """
    received: list[int] = []

    def forward(number: int, frame: FrameType | None) -> None:
        received.append(number)
        for worker in workers:
            if len(received) > 1:
                worker.kill()
            elif sys.platform != "win32":
                # On Windows, the console itself sends Ctrl-C to every worker.
                worker.send_signal(number)

    stopping = (signal.SIGINT, signal.SIGTERM)
    previous_handlers = {number: signal.signal(number, forward) for number in stopping}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _wait(workers: list[Worker]) -> int:
    """Return the exit status of the first worker that fails, or 0 if none does."""
    failure, deadline = 0, inf
    while time.monotonic() < deadline:
        statuses = [worker.poll() for worker in workers]  # None while a worker still runs
        failures = [status for status in statuses if status]
        if failures and not failure:
            # A killed worker has a negative status, and is the cause of the others' failures.
            failure = min(failures)
            deadline = time.monotonic() + (SECONDS_TO_SAVE if failure > 128 else SECONDS_TO_FAIL)
        if None not in statuses:
            break
        time.sleep(0.05)
    return failure


def _first_line(error_file: Path) -> str:
    with suppress(FileNotFoundError):
        return error_file.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
    return ""


def _describe_failure(status: int) -> str:
    if status == KILLED_STATUS:
        return f"a training process was killed by signal {-status}, perhaps for lack of memory"
    if status < 0:
        return f"a training process was killed by signal {-status}"
    return "a training process failed"
