"""One run from start to end, new or resumed, in this process or in several."""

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
from typing import Any

from handgrad.conf.schema import Config
from handgrad.errors import UserError
from handgrad.pages.terminal import print_findings, print_metrics, print_notes
from handgrad.storage import files, folders, sweeps
from handgrad.training import cluster
from handgrad.training.process import prepare_for_training, reuse_memory

DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


@dataclass
class Job:
    config: Config
    folder: Path | None = None  # to go on in; otherwise a new one is claimed
    class_folders: Sequence[Path] = ()  # where the user's own model may be
    swept: Sequence[str] | None = None  # in a sweep, the keys that vary


def start(job: Job, apart: bool = False) -> None:
    """With `apart`, even a run on one device gets a process of its own."""
    trainer = job.config.trainer
    if layout := cluster.placed(wanted=(trainer.devices, trainer.num_nodes) != (1, 1)):
        trainer.devices, trainer.num_nodes = layout
    elif trainer.devices != 1:
        trainer.devices = cluster.count_devices(trainer)
    if not layout and (apart or trainer.devices * trainer.num_nodes > 1):
        cluster.supervise(job, trainer)
    else:
        execute(job)


def execute(job: Job) -> None:
    from handgrad.training import ddp  # seconds of imports, so only once the settings pass
    from handgrad.training.capacity import memory_explained

    prepare_for_training()
    ddp.join()
    with ExitStack() as held, memory_explained(job.config):
        if ddp.rank():
            held.enter_context(redirect_stdout(held.enter_context(Path(os.devnull).open("w"))))
        try:
            _train(job, held)
        except OSError as error:  # from the two logs, which grow as the run goes
            if error.errno not in DISK_ERRORS:
                raise
            raise UserError(
                f"cannot write {error.filename or 'in the run folder'}: {error.strerror}"
            ) from error


def _train(job: Job, held: ExitStack) -> None:
    from handgrad.storage.resuming import mend_best, require_same_run, starting_point
    from handgrad.training import ddp
    from handgrad.training.assembly import edits_that_run
    from handgrad.training.run import Run

    config = job.config

    def hold() -> Path:
        folder = job.folder or folders.claim(config.name, config.run_dir, files.CONFIG)
        held.enter_context(folders.locked(folder))
        if not job.folder:
            files.write_yaml(folder / files.CONFIG, asdict(config))
        return folder

    folder = ddp.first(hold) if job.folder else None
    point = ddp.first(partial(starting_point, folder)) if folder else None
    run = ddp.each(lambda: Run(config, job.class_folders, point))
    if len(set(ddp.gather(run.data.fingerprint))) > 1:
        raise UserError("the processes read different data: give every machine the same files")
    folder = folder or ddp.first(hold)
    ddp.first(lambda: require_same_run(folder, point, asdict(config), run.data.fingerprint))
    if point:
        run.require_same_code(point)
    if ddp.first(lambda: _is_finished(folder, config)):
        print(
            f"{folder} has finished"
            + "; a higher trainer.max_epochs would extend it" * (job.swept is None)
        )
        _print_results(ddp.first(lambda: files.read_json(folder / files.METRICS)))
        return

    if not point and ddp.first((folder / files.METRICS).exists):
        raise UserError(f"{folder} has results but no checkpoint to go on from: start a new run")
    if point:
        point = ddp.first(partial(mend_best, point))
    what = f"{config.model['name']} ({run.parameters:,} parameters) on {config.data['name']}"
    device = run.accelerator + (f" × {ddp.size()}" if ddp.size() > 1 else "")
    print(f"Training {what}, device {device}, in {folder}")
    if point:
        print(f"Going on from step {point.content['global_step']:,}")
    elif job.folder and job.swept is None:
        print("Nothing was saved yet: starting at step 0")
    print_notes([*run.data.notes, *edits_that_run(run.task)], sys.stdout)
    reuse_memory()
    if job.swept is None:
        ddp.first(lambda: sweeps.leave(folder, asdict(config)))
    try:
        metrics = run.fit(folder, job.swept or (), point.content if point else None)
    except UserError:
        if run.findings:
            print_findings(run.findings, config.gradients.enabled)
        raise
    except (SystemExit, KeyboardInterrupt):
        if job.swept is None:
            print(f"\nStopped. To go on: {_resume_command(job, folder)}", flush=True)
        raise
    _print_results(metrics)
    print(f"Trained in {metrics['train/seconds']:.1f} s with engine {run.engine}")
    print_findings(run.findings, config.gradients.enabled)
    if point and run.findings:
        print("These cover the run from its first step. Try a remedy in a new run.")
    if job.swept is None:
        point_to("Run", folder)


def _is_finished(folder: Path, config: Config) -> bool:
    try:
        files.read_json(folder / files.METRICS)
    except UserError:  # missing, or damaged: the checkpoints give it again
        return False
    before = files.read_settings(folder)["trainer"]
    return all(before[key] == getattr(config.trainer, key) for key in ("max_epochs", "patience"))


def _print_results(metrics: dict[str, Any]) -> None:
    print(f"\nBest checkpoint: epoch {metrics['best/epoch']} of {metrics['train/epochs']}")
    print_metrics(
        {k: v for k, v in metrics.items() if k.startswith(("val/", "test/")) and v is not None}
    )


def _resume_command(job: Job, folder: Path) -> str:
    words = ["handgrad", "resume", str(folder)]
    module, own, _ = job.config.model["name"].partition(":")
    if own:
        file = getattr(sys.modules.get(module), "__file__", None)
        words += ["--trust", file if file and Path(file).stem == module else module]
    return shlex.join(words)


def point_to(kind: str, folder: Path) -> None:
    board = Path(sys.executable).with_name("tensorboard")  # a venv need not be activated
    command = str(board) if board.exists() and not shutil.which("tensorboard") else "tensorboard"
    print(f"{kind} folder: {folder}")
    print(f"See the curves and gradients: {shlex.join([command, '--logdir', str(folder)])}")
