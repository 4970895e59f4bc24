"""A stored run's metrics, on its own test data or on a new file."""

from collections.abc import Sequence
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from handgrad.conf.schema import Config
from handgrad.datamodules import Data
from handgrad.devices.choice import choose_device
from handgrad.inputs.file_format import KEYS
from handgrad.storage.checkpoint import read_checkpoint
from handgrad.storage.trained import Trained
from handgrad.training.assembly import load_data, make_task
from handgrad.training.precision import computing_in, require_precision
from handgrad.training.progress import EvaluationLines


def evaluate(
    run: Path, source: Path | None, trust: Sequence[str], device_name: str, **format_keys: str
) -> tuple[dict[str, float], list[str]]:
    """Return the metrics, and notes on the data.

    Without a `source`, the run's own test data is scored. `format_keys`, such as
    encoding="cp1252", say how the file is written.
    """
    device = choose_device(device_name)
    checkpoint = read_checkpoint(run)
    config = Config.from_plain(checkpoint.config)
    require_precision(config.trainer.precision, device)
    trained = Trained(checkpoint.model(trust), checkpoint.preparation, checkpoint.config)
    if source is None:
        keys = KEYS if "target" in config.data else config.data
        config.data |= {key: value for key, value in format_keys.items() if key in keys}
        data = load_data(config, checkpoint)
    else:
        splits = {"test": trained.read(source, labelled=True, **format_keys)}
        data = Data(splits, trained.preparation, batch_size=config.data.get("batch_size", 128))
    trainer = Trainer(
        accelerator=device.type,
        devices=1,
        precision=config.trainer.precision,  # type: ignore[arg-type]
        plugins=[LightningEnvironment()],  # one process, also inside a SLURM job
        logger=False,
        enable_checkpointing=False,
        callbacks=[EvaluationLines()],
    )
    with computing_in(config.trainer.precision, trained.model, device):
        (metrics,) = trainer.test(make_task(config, data, trained.model), data, verbose=False)
    return dict(metrics) | data.baselines(), trained.notes
