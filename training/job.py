"""One run from start to end, new or resumed, in this process or in several.

torch and Lightning take seconds to import. The functions here import them only when they need
them, so that a mistyped setting is reported at once.
"""

import errno
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handgrad.conf.model_schema import source_name
from handgrad.conf.schema import Config
from handgrad.errors import UserError
from handgrad.pages.terminal import print_findings, print_metrics, print_notes
from handgrad.storage import files, folders, sweeps
from handgrad.training import cluster
from handgrad.training.process import prepare_for_training, reuse_memory
from handgrad.training.supervisor import supervise

if TYPE_CHECKING:
    from handgrad.storage.checkpoint import Checkpoint
    from handgrad.training.run import Run

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


@dataclass
class RunRequest:
    """All that a process needs to know to carry out one run."""

    config: Config
    folder: Path | None = None  # an existing folder to go on in; otherwise a new one is claimed
    class_folders: Sequence[Path] = ()  # where the user's own model may be
    swept_keys: Sequence[str] | None = None  # in a sweep, the keys that vary

    @property
    def in_sweep(self) -> bool:
        return self.swept_keys is not None


def start(request: RunRequest, own_process: bool = False) -> None:
    """Carry out the run here, or in worker processes if it needs several.

    With `own_process`, even a run on one device gets a worker process.
    """
    trainer = request.config.trainer
    several_wanted = trainer.devices != 1 or trainer.num_nodes != 1
    if placement := cluster.find_placement(several_wanted):
        # torchrun or SLURM has already started the processes, and this is one of them.
        trainer.devices = placement.processes_per_node
        trainer.num_nodes = placement.nodes
        execute(request)
        return
    if trainer.devices != 1:
        trainer.devices = cluster.count_devices(trainer)
    if own_process or trainer.devices * trainer.num_nodes > 1:
        supervise(request, trainer)
    else:
        execute(request)


def execute(request: RunRequest) -> None:
    """Do this process's share of the run."""
    from handgrad.training import ddp
    from handgrad.training.capacity import memory_explained

    prepare_for_training()
    ddp.join()
    with ExitStack() as until_the_end, memory_explained(request.config):
        if ddp.rank() > 0:
            nowhere = until_the_end.enter_context(Path(os.devnull).open("w"))
            until_the_end.enter_context(redirect_stdout(nowhere))
        try:
            run, folder = _open_run(request, until_the_end)
            _train_unless_finished(request, run, folder)
        except OSError as error:
            # The TensorBoard log and the gradient history grow during the run, and can fill a disk.
            if error.errno not in DISK_ERRORS:
                raise
            raise UserError(
                f"cannot write {error.filename or 'in the run folder'}: {error.strerror}"
            ) from error


def _open_run(request: RunRequest, locks: ExitStack) -> tuple["Run", Path]:
    """Build the run, lock its folder, and check that the run fits what the folder holds.

    An existing folder is locked first, because its checkpoint is needed to build the run. A new
    folder is claimed last, so that a mistake in the settings leaves nothing behind.
    """
    from handgrad.storage.resuming import require_same_run, starting_point
    from handgrad.training import ddp
    from handgrad.training.run import Run

    config = request.config

    def lock_folder() -> Path:
        folder = request.folder or folders.claim(config.name, config.run_dir, files.CONFIG)
        locks.enter_context(folders.locked(folder))
        return folder

    checkpoint: Checkpoint | None = None
    if request.folder:
        folder = ddp.on_rank_zero(lock_folder)
        checkpoint = ddp.on_rank_zero(lambda: starting_point(folder))
    run = ddp.on_every_rank(lambda: Run(config, request.class_folders, checkpoint))
    fingerprint = run.data.fingerprint
    if len(set(ddp.gather(fingerprint))) > 1:
        raise UserError("the processes read different data: give every machine the same files")
    if not request.folder:
        folder = ddp.on_rank_zero(lock_folder)
    ddp.on_rank_zero(lambda: require_same_run(folder, checkpoint, asdict(config), fingerprint))
    if checkpoint:
        run.require_same_code(checkpoint)
    return run, folder


def _train_unless_finished(request: RunRequest, run: "Run", folder: Path) -> None:
    from handgrad.storage.resuming import mend_best
    from handgrad.training import ddp

    if ddp.on_rank_zero(lambda: _is_finished(folder, request.config)):
        if request.in_sweep:
            print(f"{folder} has finished")
        else:
            print(f"{folder} has finished; a higher trainer.max_epochs would extend it")
        _print_results(ddp.on_rank_zero(lambda: files.read_json(folder / files.METRICS)))
        return
    if run.start:
        run.start = ddp.on_rank_zero(partial(mend_best, run.start))
    elif ddp.on_rank_zero((folder / files.METRICS).exists):
        raise UserError(f"{folder} has results but no checkpoint to go on from: start a new run")
    _announce(request, run, folder)
    reuse_memory()
    if not request.in_sweep:
        ddp.on_rank_zero(lambda: sweeps.leave(folder, asdict(request.config)))
    _train(request, run, folder)


def _is_finished(folder: Path, config: Config) -> bool:
    try:
        files.read_json(folder / files.METRICS)
    except UserError:
        # The file is missing or damaged. Going on from the last checkpoint writes it again.
        return False
    stored = files.read_settings(folder)["trainer"]
    return all(stored[key] == getattr(config.trainer, key) for key in ("max_epochs", "patience"))


def _announce(request: RunRequest, run: "Run", folder: Path) -> None:
    from handgrad.devices.choice import unused_gpu
    from handgrad.training import ddp
    from handgrad.training.assembly import edits_that_run, unmeasured

    config = request.config
    model = f"{source_name(config.model)} ({run.parameters:,} parameters)"
    device = run.accelerator
    if ddp.size() > 1:
        device += f" × {ddp.size()}"
    print(f"Training {model} on {config.data['name']}, device {device}, in {folder}")
    if run.start:
        print(f"Going on from step {run.start.content['global_step']:,}")
    elif request.folder and not request.in_sweep:
        print("Nothing was saved yet: starting at step 0")
    notes = unused_gpu(config.trainer.accelerator)
    notes += [*run.data.notes, *edits_that_run(run.task), *unmeasured(run.task)]
    print_notes(notes, sys.stdout)


def _train(request: RunRequest, run: "Run", folder: Path) -> None:
    """Train, and print how it ended: with results, with an error, or stopped by a signal."""
    tracked = request.config.gradients.enabled
    try:
        metrics = run.fit(folder, request.swept_keys or ())
    except UserError:
        if run.findings:
            print_findings(run.findings, tracked)
        raise
    except (SystemExit, KeyboardInterrupt):
        if not request.in_sweep:
            print(f"\nStopped. To go on: {_resume_command(request.config, folder)}", flush=True)
        raise
    _print_results(metrics)
    print(f"Trained in {metrics['train/seconds']:.1f} s with engine {run.engine}")
    print_findings(run.findings, tracked)
    if run.start and run.findings:
        print("These cover the run from its first step. Try a remedy in a new run.")
    if not request.in_sweep:
        point_to("Run", folder)


def _print_results(metrics: dict[str, Any]) -> None:
    print(f"\nBest checkpoint: epoch {metrics['best/epoch']} of {metrics['train/epochs']}")
    print_metrics(
        {k: v for k, v in metrics.items() if k.startswith(("val/", "test/")) and v is not None}
    )


def _resume_command(config: Config, folder: Path) -> str:
    words = ["handgrad", "resume", str(folder)]
    if ":" in source_name(config.model):
        # The model is the user's own class, which `resume` imports only if it is trusted.
        module = source_name(config.model).partition(":")[0]
        file = getattr(sys.modules.get(module), "__file__", None)
        is_single_file = file and Path(file).stem == module
        words += ["--trust", str(file) if is_single_file else module]
    return shlex.join(words)


def point_to(kind: str, folder: Path) -> None:
    """Print where the results are, and the command that opens them in TensorBoard."""
    command = "tensorboard"
    # In a virtual environment that is not activated, the program needs its full path.
    beside_python = Path(sys.executable).with_name("tensorboard")
    if beside_python.exists() and not shutil.which("tensorboard"):
        command = str(beside_python)
    print(f"{kind} folder: {folder}")
    print(f"See the curves and gradients: {shlex.join([command, '--logdir', str(folder)])}")
