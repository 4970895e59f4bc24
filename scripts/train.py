"""handgrad train: one run, or with -m a sweep that ends in a table."""

import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from omegaconf import DictConfig

from handgrad.conf.launch import checked, config_folders, launch
from handgrad.conf.overrides import sweep_job
from handgrad.conf.schema import Config
from handgrad.errors import UserError
from handgrad.scripts.main import main
from handgrad.scripts.output import print_findings, print_metrics, print_notes
from handgrad.scripts.process import prepare_for_training
from handgrad.scripts.sweep import report
from handgrad.storage import files, folders, sweeps


def train(config: Config, folder: Path | None = None, swept: Iterable[str] = ()) -> Path:
    from handgrad.training.run import Run  # seconds of imports, so only once the settings pass

    prepare_for_training()
    run = Run(config, config_folders())
    folder = folder or folders.claim(config.name, config.run_dir, files.CONFIG)
    what = f"{config.model['name']} ({run.parameters:,} parameters) on {config.data['name']}"
    print(f"Training {what}, device {run.accelerator}, in {folder}")
    print_notes(run.data.notes, sys.stdout)
    try:
        metrics = run.fit(folder, swept)
    except UserError:
        print_findings(run.findings, config.gradients.enabled)
        raise
    print(f"\nBest checkpoint: epoch {metrics['best/epoch']} of {metrics['train/epochs']}")
    print_metrics({k: v for k, v in metrics.items() if k.startswith(("val/", "test/"))})
    print(f"Trained in {metrics['train/seconds']:.1f} s with engine {run.engine}")
    print_findings(run.findings, config.gradients.enabled)
    return folder


def job(settings: DictConfig) -> None:
    if (place := sweep_job(sweeps.SWEEP)) is None:
        _point_to("Run", train(checked(settings)))
        return
    sweep, number, swept = place
    label = ",".join(f"{key}={value}" for key, value in swept.items())
    folder = folders.claim("", sweep / f"{number}_{folders.safe_name(label)}", sweeps.JOB)
    files.write_json(folder / sweeps.JOB, {"number": number, "settings": swept})
    print(f"\nJob {number}: {label}", flush=True)
    try:
        train(checked(settings), folder, swept)
    except UserError as error:  # the other jobs go on, and the table counts this one as failed
        print(f"error: {error}", file=sys.stderr)


def _point_to(kind: str, folder: Path) -> None:
    board = Path(sys.executable).with_name("tensorboard")  # a venv need not be activated
    command = str(board) if board.exists() and not shutil.which("tensorboard") else "tensorboard"
    print(f"{kind} folder: {folder}")
    print(f"See the curves and gradients: {shlex.join([command, '--logdir', str(folder)])}")


def _finish(sweep: Path) -> int:
    if not any(sweep.glob(f"*/{sweeps.JOB}")):  # it never began
        (sweep / sweeps.SWEEP).unlink()
        sweep.rmdir()
        return 0
    failed = report(sweep)
    _point_to("Sweep", sweep)
    return failed


def run(words: list[str]) -> None:
    claimed: list[Path] = []

    def claim_sweep(name: str, run_dir: str | None) -> Path:
        if not claimed:
            claimed.append(folders.claim(name, run_dir, sweeps.SWEEP))
        return claimed[0]

    try:
        launch(job, words, claim_sweep)
    finally:
        failed = _finish(claimed[0]) if claimed else 0
    if failed:
        raise UserError(f"{failed} of the sweep's jobs failed, each with its cause above")


if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
