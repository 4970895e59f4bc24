"""Several processes for one run: placed by torchrun or SLURM, or started and watched here.

Lightning's own launcher would run the whole command line again in each of them, sweep and all.
"""

import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from os import environ
from typing import Any

from handgrad.conf.schema import TrainerConfig
from handgrad.errors import UserError

CPU_PROCESSES = 2  # for trainer=ddp without a GPU
GRACE_SECONDS = 3  # for the others to end by themselves, once one has failed


def placed(wanted: bool) -> tuple[int, int] | None:
    """The processes on each machine and the machines, if a launcher has started several.

    SLURM's variables are also set in a batch script itself, so outside srun they count only if the
    settings `wanted` several processes. They are then copied to the ones that torchrun sets.
    """
    tasks = int(environ.get("SLURM_STEP_NUM_TASKS") or environ.get("SLURM_NTASKS") or 1)
    under_srun = "SLURM_PROCID" in environ and (wanted or "SLURM_STEP_ID" in environ)
    shell = (
        environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
        and "SLURM_STEP_NUM_TASKS" not in environ
    )
    if "RANK" not in environ and tasks > 1 and under_srun and not shell:
        nodes = int(environ.get("SLURM_STEP_NUM_NODES") or environ.get("SLURM_NNODES") or 1)
        environ.update(
            _variables(
                int(environ["SLURM_NODEID"]), nodes, int(environ["SLURM_LOCALID"]), tasks // nodes
            )
        )
        if tasks % nodes or environ["RANK"] != environ["SLURM_PROCID"]:
            raise UserError(
                "every machine needs the same number of tasks: use srun --ntasks-per-node"
            )
        from lightning.pytorch.plugins.environments import SLURMEnvironment

        slurm = SLURMEnvironment(auto_requeue=False)
        environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))
    if "RANK" not in environ or (processes := int(environ.get("WORLD_SIZE", 1))) == 1:
        return None
    each = int(environ.get("LOCAL_WORLD_SIZE", 1))
    environ.update(
        _variables(
            int(environ["RANK"]) // each, processes // each, int(environ["RANK"]) % each, each
        )
    )
    return each, processes // each


def _variables(node: int, nodes: int, local: int, each: int) -> dict[str, str]:
    values = {"RANK": node * each + local, "WORLD_SIZE": nodes * each, "NODE_RANK": node}
    return {
        k: str(v) for k, v in (values | {"LOCAL_RANK": local, "LOCAL_WORLD_SIZE": each}).items()
    }


def count_devices(trainer: TrainerConfig) -> int:
    import torch

    gpus = 0 if trainer.accelerator == "cpu" else torch.cuda.device_count()
    if 0 < gpus < trainer.devices:
        raise UserError(
            f"trainer.devices={trainer.devices}, and PyTorch finds {gpus} GPUs: lower it"
        )
    return trainer.devices if trainer.devices > 0 else gpus or CPU_PROCESSES


def supervise(job: Any, trainer: TrainerConfig) -> None:
    """Run `job` in this machine's processes. When this returns or raises, none of them is left."""
    shared = {"OMP_NUM_THREADS": str(max(1, _cores() // trainer.devices))} | dict(environ)
    node = 0
    if trainer.num_nodes > 1:
        if not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= environ.keys():
            raise UserError(
                "several machines need torchrun, srun, or MASTER_ADDR, MASTER_PORT and NODE_RANK"
            )
        node = int(environ["NODE_RANK"])
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    workers: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def forward(number: int, frame: Any) -> None:
        received.append(number)
        for worker in workers:
            worker.send_signal(number if len(received) == 1 else signal.SIGKILL)

    reader, writer = os.pipe()  # for the line that says what went wrong
    before = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for local in range(trainer.devices):
            worker = subprocess.Popen(
                [sys.executable, "-P", "-m", "handgrad.training.worker", str(writer)],
                stdin=subprocess.PIPE, pass_fds=[writer], start_new_session=True,
                env=shared | _variables(node, trainer.num_nodes, local, trainer.devices),
            )  # fmt: skip
            workers.append(worker)
            pickle.dump(job, worker.stdin)  # type: ignore[arg-type]
            worker.stdin.flush()  # type: ignore[union-attr]
        status = _wait(workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
        for number, handler in before.items():
            signal.signal(number, handler)
        os.close(writer)
        os.set_blocking(reader, False)
        with os.fdopen(reader, "rb") as messages:
            mistake = (messages.read() or b"").decode(errors="replace").partition("\n")[0]
    if received or status in (130, 143):
        sys.exit(128 + received[0] if received else status)
    if status:
        cause = f"was killed by signal {-status}" if status < 0 else "failed"
        cause += ", perhaps for lack of memory" * (status == -signal.SIGKILL)
        raise UserError(mistake or f"a training process {cause}")


def _wait(workers: list[subprocess.Popen[bytes]]) -> int:
    """The first failure's status, or 0."""
    status, deadline = 0, float("inf")
    while time.monotonic() < deadline:
        codes = [worker.poll() for worker in workers]
        if not status and any(codes):
            status = min(filter(None, codes))
            deadline = time.monotonic() + GRACE_SECONDS * (10 if status > 128 else 1)
        if None not in codes:
            break
        time.sleep(0.05)
    return status


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
