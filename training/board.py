"""A run's TensorBoard logger, with an HPARAMS tab that compares any runs."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from time import time
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import hparams, scalar

from handgrad.conf.messages import all_keys
from handgrad.storage.files import dotted, replacing

# TensorBoard reads event files in the order of their names, and shows the first settings that it
# finds. So the settings have a file that sorts first, and a resumed run replaces that file.
SETTINGS_EVENTS = "events.out.tfevents.0.settings"
RESULT_EVENTS = "events.out.tfevents.*.results"
USUAL_COLUMNS = ("model.name", "data.name", "optimizer.lr", "seed", "parameters")
LEFT_OUT = ("name", "variants", "show", "run_dir", "data.root", "data.path")


class RunLogger(TensorBoardLogger):
    """Writes event files straight into the run folder, and nothing else."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard drops what an earlier attempt logged from `first_step` on."""
        super().__init__(
            folder,
            name="",
            version="",
            default_hp_metric=False,
            flush_secs=5,
            purge_step=first_step,
        )

    def save(self) -> None:
        """Do not write Lightning's hparams.yaml, because config.yaml holds the same."""

    @rank_zero_only
    def log_settings(
        self, settings: Mapping[str, Any], metrics: Iterable[str], swept_keys: Iterable[str]
    ) -> None:
        """`metrics` are the tags of the scalars that the tab shows beside the settings."""
        experiment, session, _ = hparams(columns(settings), dict.fromkeys(metrics))
        # The tab opens with five columns, and prefers those marked as differing between runs.
        swept_columns = [
            f"{key}.name" if isinstance(settings.get(key), dict) else key for key in swept_keys
        ]
        first_columns = list(dict.fromkeys([*swept_columns, *USUAL_COLUMNS]))[:5]
        plugin = experiment.value[0].metadata.plugin_data
        content = HParamsPluginData.FromString(plugin.content)
        for column in content.experiment.hparam_infos:
            column.differs = column.name in first_columns
        plugin.content = content.SerializeToString()
        self._replace(SETTINGS_EVENTS, [experiment, session], step=0)

    def log_results(self, results: Mapping[str, float], step: int) -> None:
        """The results get a file of their own, which sorts last and which a resumed run deletes."""
        newest = RESULT_EVENTS.replace("*", str(int(time()) + 1))
        self._replace(newest, [scalar(tag, value) for tag, value in results.items()], step)

    def _replace(self, name: str, summaries: Iterable[Summary], step: int) -> None:
        events = [Event(wall_time=time(), file_version="brain.Event:2")]
        events += [Event(wall_time=time(), step=step, summary=summary) for summary in summaries]
        with replacing(Path(self.log_dir) / name) as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def columns(settings: Mapping[str, Any]) -> dict[str, Any]:
    """TensorBoard takes its columns from a single run, so each run must have every key and type.

    A key that is unset, or belongs to another model, is 0 or "-".
    """
    blanks = {int: 0, float: 0.0, int | None: 0, float | None: 0.0, int | str | None: 0}
    flat: dict[str, Any] = {key: blanks.get(kind, "-") for key, kind in all_keys().items()}
    for key, value in dotted(settings).items():
        if value is not None:
            flat[key] = value if type(value) in (int, float) else str(value)
    return {key: value for key, value in flat.items() if key not in LEFT_OUT}
