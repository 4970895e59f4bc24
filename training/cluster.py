"""Finds this process's place in a run with several, from what torchrun or SLURM says.

The rest of handgrad reads only torchrun's environment variables, so SLURM's are translated here.
"""

from os import environ
from typing import NamedTuple

from handgrad.conf.schema import TrainerConfig
from handgrad.errors import UserError

CPU_PROCESSES = 2  # for trainer=ddp without a GPU


class Placement(NamedTuple):
    """One process among all of a run's. A node is a machine."""

    node: int
    nodes: int
    local_rank: int  # counted within the node
    processes_per_node: int

    def variables(self) -> dict[str, str]:
        """The environment variables that torchrun would set for this process."""
        return {
            "RANK": str(self.node * self.processes_per_node + self.local_rank),
            "WORLD_SIZE": str(self.nodes * self.processes_per_node),
            "NODE_RANK": str(self.node),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.processes_per_node),
        }


def find_placement(several_wanted: bool) -> Placement | None:
    """This process's place if a launcher has started several processes, and otherwise None.

    `several_wanted` says whether the settings ask for several processes. Any of torchrun's
    variables that the launcher left out are set here.
    """
    if "RANK" not in environ and _is_slurm_task(several_wanted):
        _translate_slurm_variables()
    if "RANK" not in environ:
        return None
    processes = int(environ.get("WORLD_SIZE", 1))
    if processes == 1:
        return None
    per_node = int(environ.get("LOCAL_WORLD_SIZE", 1))
    node, local_rank = divmod(int(environ["RANK"]), per_node)
    placement = Placement(node, processes // per_node, local_rank, per_node)
    environ.update(placement.variables())
    return placement


def _slurm_tasks() -> int:
    return int(environ.get("SLURM_STEP_NUM_TASKS") or environ.get("SLURM_NTASKS") or 1)


def _is_slurm_task(several_wanted: bool) -> bool:
    """Whether SLURM started this process as one of several tasks.

    SLURM also sets its variables in an interactive shell and in a batch script, where only one
    process runs. So outside a step of srun, they count only if the settings ask for several.
    """
    if "SLURM_PROCID" not in environ or _slurm_tasks() <= 1:
        return False
    named_like_a_shell = environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if named_like_a_shell and "SLURM_STEP_NUM_TASKS" not in environ:
        return False
    return several_wanted or "SLURM_STEP_ID" in environ


def _translate_slurm_variables() -> None:
    tasks = _slurm_tasks()
    nodes = int(environ.get("SLURM_STEP_NUM_NODES") or environ.get("SLURM_NNODES") or 1)
    node, local_rank = int(environ["SLURM_NODEID"]), int(environ["SLURM_LOCALID"])
    environ.update(Placement(node, nodes, local_rank, tasks // nodes).variables())
    if tasks % nodes != 0 or environ["RANK"] != environ["SLURM_PROCID"]:
        raise UserError("every machine needs the same number of tasks: use srun --ntasks-per-node")
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    slurm = SLURMEnvironment(auto_requeue=False)
    environ.update(MASTER_ADDR=slurm.main_address, MASTER_PORT=str(slurm.main_port))


def count_devices(trainer: TrainerConfig) -> int:
    """How many processes to start on this machine. `trainer.devices=-1` means one for each GPU."""
    import torch

    if trainer.accelerator == "mps":
        gpus = 1
    else:
        gpus = 0 if trainer.accelerator == "cpu" else torch.cuda.device_count()
    if 0 < gpus < trainer.devices:
        raise UserError(
            f"trainer.devices={trainer.devices}, and PyTorch finds {gpus} GPUs: lower it"
        )
    if trainer.devices > 0:
        return trainer.devices
    return gpus or CPU_PROCESSES
