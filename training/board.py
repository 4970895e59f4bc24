"""A run's TensorBoard logger, with an HPARAMS tab that compares any runs."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.tensorboard.summary import hparams

from handgrad.conf.mistakes import all_keys

FIRST = ("model.name", "data.name", "optimizer.lr", "seed", "parameters")
LEFT_OUT = ("name", "run_dir", "data.root")


class RunLogger(TensorBoardLogger):
    """Writes event files straight into the run folder, and nothing else."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="", version="", default_hp_metric=False)

    def save(self) -> None:
        """config.yaml stands in for Lightning's hparams.yaml."""

    def log_settings(self, settings: Mapping[str, Any], metrics: Iterable[str]) -> None:
        """`metrics` are the tags of the scalars that the tab shows beside the settings."""
        experiment, session, _ = hparams(columns(settings), dict.fromkeys(metrics))
        for summary in (experiment, session):
            self.experiment.file_writer.add_summary(summary)


def columns(settings: Mapping[str, Any]) -> dict[str, Any]:
    """TensorBoard takes its columns from one run, so each run has every key, with one type.

    A key that is unset, or belongs to another model, is 0, false or "-".
    """
    blanks = {int: 0, float: 0.0, int | None: 0, float | None: 0.0, bool: False}
    flat: dict[str, Any] = dict.fromkeys(FIRST)
    flat |= {key: blanks.get(kind, "-") for key, kind in all_keys().items()}  # type: ignore[call-overload]
    for group, values in settings.items():
        nested = values if isinstance(values, dict) else {"": values}
        for key, value in nested.items():
            if value is not None:
                plain = value if isinstance(value, int | float | str) else str(value)
                flat[f"{group}.{key}".rstrip(".")] = plain
    return {key: value for key, value in flat.items() if key not in LEFT_OUT}
