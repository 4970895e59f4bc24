"""A sweep under any of Hydra's launchers and sweepers: its folder, and each of its jobs."""

import secrets
import shlex
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from math import inf
from pathlib import Path
from typing import Any, TypeVar

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from handgrad.conf.launch import checked, class_folders
from handgrad.conf.messages import explain
from handgrad.conf.model_schema import source_name
from handgrad.conf.overrides import swept_values
from handgrad.errors import UserError
from handgrad.pages import sweep_table
from handgrad.pages.sweep_report import report
from handgrad.storage import files, folders, sweeps
from handgrad.training import cluster
from handgrad.training.job import RunRequest, point_to, start

T = TypeVar("T")


@dataclass
class Sweep:
    """The sweep that the command line `words` ask for. Hydra calls each of its runs a job.

    `token` tells this command's jobs from those of an earlier command in the same folder. Under
    torchrun every process runs the sweep, and only rank 0 has `owns_folder` set and writes files.
    """

    words: list[str]
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    folder: Path | None = None
    owns_folder: bool = False
    _lock: ExitStack = field(default_factory=ExitStack)

    def __getstate__(self) -> dict[str, Any]:
        """Launchers pickle the sweep for their jobs. The lock stays in this process."""
        return vars(self) | {"_lock": None}

    def claim(self, name: str, run_dir: str | None) -> Path:
        """Lock the sweep's folder, which is new unless `run_dir` holds an earlier sweep."""

        def lock_folder() -> Path:
            if run_dir and (Path(run_dir).expanduser() / sweeps.SWEEP).exists():
                folder = Path(run_dir).expanduser()
            else:
                folder = folders.claim(name, run_dir, sweeps.SWEEP)
            self._lock.enter_context(folders.locked(folder))
            self.owns_folder = True
            return folder

        if self.folder is None:
            self.folder = _on_rank_zero(lock_folder)
        return self.folder

    def job(self, settings: DictConfig) -> float:
        """Run one job, and return its score for a sweeper that searches, such as Optuna.

        A job that fails is recorded with the worst possible score, and the sweep goes on.
        """
        hydra = HydraConfig.get()
        sweep_folder = Path(hydra.sweep.dir)
        entry = sweeps.Entry(self.token, int(hydra.job.num), swept_values(self.words))
        _on_rank_zero(lambda: print(f"\nJob {entry.number}: {entry.label}", flush=True))
        try:
            badness = _train_job(settings, sweep_folder, entry)
        except BrokenPipeError:
            raise
        except Exception as error:
            _record_failure(error, sweep_folder, entry)
            badness = inf
        maximises = "maximize" in str(hydra.sweeper.get("direction"))
        return -badness if maximises else badness

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Print and write the table of results when the block ends, even if it was stopped."""
        with self._lock:
            try:
                yield
            except (SystemExit, KeyboardInterrupt):
                if self.owns_folder:
                    words = [word for word in self.words if not word.startswith("run_dir=")]
                    again = shlex.join(["handgrad", "train", *words, f"run_dir={self.folder}"])
                    print(f"\nStopped. To go on: {again}")
                raise
            finally:
                failures = self._finish()
        if failures:
            raise UserError(f"{len(failures)} of the sweep's jobs failed, first: {failures[0]}")

    def _finish(self) -> list[str]:
        """Report the results, and return the errors of the jobs that failed."""
        if not (self.folder and self.owns_folder):
            return []
        rows = sweep_table.collect(self.folder, self.token)
        if not rows:
            _remove_if_never_begun(self.folder)
            return []
        sweep_table.write_results(self.folder, sweep_table.collect_all(self.folder, self.token))
        report(self.folder, rows)
        point_to("Sweep", self.folder)
        return [error for row in rows for error in row.errors]


def _train_job(settings: DictConfig, sweep_folder: Path, entry: sweeps.Entry) -> float:
    """Return the job's `trainer.monitor` metric, with the sign that makes lower mean better."""
    config = checked(settings)
    places = class_folders(settings)
    entry.key = sweeps.key_of(asdict(config), _source_digests(source_name(config.model), places))
    entry.package = sweeps.package_hash()
    folder = _on_rank_zero(lambda: sweeps.enter(sweep_folder, entry))
    # Under a launcher such as joblib's, a crash in a shared process would end all the jobs.
    own_process = "Basic" not in HydraConfig.get().launcher._target_
    start(RunRequest(config, folder, places, list(entry.settings)), own_process)
    monitor = config.trainer.monitor
    score = _on_rank_zero(lambda: files.read_json(folder / files.METRICS)[monitor])
    if score is None:
        return inf
    return -score if monitor.endswith("acc") else score


def _record_failure(error: Exception, sweep_folder: Path, entry: sweeps.Entry) -> None:
    if isinstance(error, OmegaConfBaseException):
        error = explain(error)
    if isinstance(error, UserError):
        entry.error = str(error)
    else:
        traceback.print_exception(error)
        entry.error = repr(error)
    _on_rank_zero(lambda: sweeps.enter(sweep_folder, entry))
    _on_rank_zero(lambda: print(f"error: {entry.error}", file=sys.stderr))


def _remove_if_never_begun(folder: Path) -> None:
    paths = list(folder.iterdir())
    if all(path.name in (sweeps.SWEEP, folders.LOCK) for path in paths):
        for path in paths:
            path.unlink()
        folder.rmdir()


def _source_digests(model: str, places: list[Path]) -> dict[str, str]:
    """The hashes of the user's own model files. A built-in model has none, and needs no torch."""
    if ":" not in model:
        return {}
    from handgrad.models.building import source_of
    from handgrad.models.source_digest import source_digests

    return source_digests(source_of(model, places), model.partition(":")[2])


def _on_rank_zero(work: Callable[[], T]) -> T:
    """Like `ddp.on_rank_zero`, but a single process is spared the import of torch."""
    if not cluster.find_placement(several_wanted=False):
        return work()
    from handgrad.training import ddp

    ddp.join()
    return ddp.on_rank_zero(work)
