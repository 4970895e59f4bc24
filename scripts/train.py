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
from handgrad.scripts.output import print_findings, print_metrics, print_notes, print_table
from handgrad.scripts.process import prepare_for_training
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


def report(sweep: Path) -> int:
    """Print and save the sweep's table. Returns the number of jobs that failed."""
    rows = sweeps.collect(sweep)
    if not rows:  # it never began
        (sweep / sweeps.SWEEP).unlink()
        sweep.rmdir()
        return 0
    sweeps.write_results(sweep, rows)
    names = sorted(sweeps.metric_names(rows), reverse=True)
    metrics = [m for m in names if m.startswith(("val/", "test/")) and m != "test/loss"]
    metrics = [m for m in metrics if "baseline" not in m and m != "val/rmse"]
    lines = []
    for row in rows:
        runs = f"{len(row.runs)}" + (f" ({row.failed} failed)" if row.failed else "")
        cells = [_mean_and_spread(*row.summary(metric)) for metric in metrics]
        cells.append(f"{row.summary('train/seconds')[0]:.1f}")
        lines.append([*row.settings.values(), runs, *(cells if row.runs else [""] * len(cells))])
    print("\nMean ± standard deviation over seeds\n")
    print_table(
        [*rows[0].settings, "runs", *metrics, "seconds"], lines, text_columns=len(rows[0].settings)
    )
    print(f"\nTable: {sweep / sweeps.RESULTS}")
    _point_to("Sweep", sweep)
    return sum(row.failed for row in rows)


def _mean_and_spread(mean: float, spread: float | None) -> str:
    return f"{mean:.4f}" + ("" if spread is None else f" ± {spread:.4f}")


def _point_to(kind: str, folder: Path) -> None:
    board = Path(sys.executable).with_name("tensorboard")  # a venv need not be activated
    command = str(board) if board.exists() and not shutil.which("tensorboard") else "tensorboard"
    print(f"{kind} folder: {folder}")
    print(f"See the curves and gradients: {shlex.join([command, '--logdir', str(folder)])}")


def run(words: list[str]) -> None:
    claimed: list[Path] = []

    def claim_sweep(run_dir: str | None) -> Path:
        if not claimed:
            claimed.append(folders.claim("sweep", run_dir, sweeps.SWEEP))
        return claimed[0]

    try:
        launch(job, words, claim_sweep)
    finally:
        failed = report(claimed[0]) if claimed else 0
    if failed:
        raise UserError(f"{failed} of the sweep's jobs failed, each with its cause above")


if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
