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

from handgrad.conf.launch import checked, config_folders
from handgrad.conf.messages import explain
from handgrad.conf.overrides import swept_values
from handgrad.errors import UserError
from handgrad.pages.sweep_report import report
from handgrad.storage import files, folders, sweeps
from handgrad.training import cluster
from handgrad.training.job import Job, point_to, start

T = TypeVar("T")


@dataclass
class Sweep:
    """Launchers pickle this for their jobs. `token` tells these jobs from an earlier command's."""

    words: list[str]
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    folder: Path | None = None
    leads: bool = False  # under torchrun, every process runs the sweep and the first one writes
    _held: ExitStack = field(default_factory=ExitStack)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def claim(self, name: str, run_dir: str | None) -> Path:
        def hold() -> Path:
            folder = Path(run_dir or "").expanduser()
            if not (run_dir and (folder / sweeps.SWEEP).exists()):
                folder = folders.claim(name, run_dir, sweeps.SWEEP)
            self._held.enter_context(folders.locked(folder))
            self.leads = True
            return folder

        self.folder = self.folder or _first(hold)
        return self.folder

    def job(self, settings: DictConfig) -> float:
        """Returns the score for a sweeper that searches. A job that fails leaves the others be."""
        hydra, swept = HydraConfig.get(), swept_values(self.words)
        sweep, entry = Path(hydra.sweep.dir), sweeps.Entry(self.token, int(hydra.job.num), swept)
        _first(lambda: print(f"\nJob {entry.number}: {entry.label}", flush=True))
        try:
            config = checked(settings)
            entry.key = sweeps.key_of(asdict(config), _source_digests(config.model["name"]))
            entry.package = sweeps.package_hash()
            folder = _first(lambda: sweeps.enter(sweep, entry))
            apart = "Basic" not in hydra.launcher._target_  # a crash would end all of joblib's jobs
            start(Job(config, folder, config_folders(), list(swept)), apart)
            score = _first(lambda: files.read_json(folder / files.METRICS)[config.trainer.monitor])
        except BrokenPipeError:
            raise
        except Exception as error:
            cause = explain(error) if isinstance(error, OmegaConfBaseException) else error
            if not isinstance(cause, UserError):
                traceback.print_exc()
            entry.error = str(cause) if isinstance(cause, UserError) else repr(cause)
            _first(lambda: sweeps.enter(sweep, entry))
            _first(lambda: print(f"error: {entry.error}", file=sys.stderr))
            score = None
        # Whichever way the sweeper is set to search, better must lie that way.
        maximise = "maximize" in str(hydra.sweeper.get("direction"))
        if score is None:
            return -inf if maximise else inf
        return score if maximise == config.trainer.monitor.endswith("acc") else -score

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Ends in the table, even if the sweep is stopped."""
        with self._held:
            try:
                yield
            except (SystemExit, KeyboardInterrupt):
                if self.leads:
                    words = [word for word in self.words if not word.startswith("run_dir=")]
                    again = shlex.join(["handgrad", "train", *words, f"run_dir={self.folder}"])
                    print(f"\nStopped. To go on: {again}")
                raise
            finally:
                failures = self._finish()
        if failures:
            raise UserError(f"{len(failures)} of the sweep's jobs failed, first: {failures[0]}")

    def _finish(self) -> list[str]:
        if not (self.folder and self.leads):
            return []
        if rows := sweeps.collect(self.folder, self.token):
            sweeps.write_results(self.folder, sweeps.collect_all(self.folder, self.token))
            report(self.folder, rows)
            point_to("Sweep", self.folder)
        elif {path.name for path in self.folder.iterdir()} <= {sweeps.SWEEP, folders.LOCK}:
            for path in self.folder.iterdir():  # it never began
                path.unlink()
            self.folder.rmdir()
        return [error for row in rows for error in row.errors]


def _source_digests(model: str) -> dict[str, str]:
    if ":" not in model:  # a built-in one, for which torch need not be imported yet
        return {}
    from handgrad.models.building import source_of
    from handgrad.models.source_digest import source_digests

    return source_digests(source_of(model, config_folders()), model.partition(":")[2])


def _first(work: Callable[[], T]) -> T:
    if not cluster.placed(wanted=False):
        return work()
    from handgrad.training import ddp

    ddp.join()
    return ddp.first(work)
