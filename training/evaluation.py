"""A stored run's metrics, on its own test data or on a new file."""

from collections.abc import Sequence
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from handgrad.conf.schema import Config, TrainerConfig
from handgrad.datamodules import Data
from handgrad.inputs.file_format import KEYS
from handgrad.storage.checkpoint import read_checkpoint
from handgrad.storage.trained import Trained
from handgrad.training.assembly import choose_accelerator, load_data, make_task
from handgrad.training.precision import any_cpu
from handgrad.training.progress import EvaluationLines


def evaluate(
    run: Path, source: Path | None, trust: Sequence[str], device: str, **spelling: str
) -> tuple[dict[str, float], list[str]]:
    """The metrics, and notes on the data."""
    checkpoint = read_checkpoint(run)
    config = Config.from_plain(checkpoint.config)
    trained = Trained(checkpoint.model(trust), checkpoint.preparation, checkpoint.config)
    if source is None:
        keys = KEYS if "target" in config.data else config.data
        config.data |= {key: value for key, value in spelling.items() if key in keys}
        data = load_data(config, checkpoint)
    else:
        splits = {"test": trained.read(source, labelled=True, **spelling)}
        data = Data(splits, trained.preparation, batch_size=config.data.get("batch_size", 128))
    trainer = Trainer(
        accelerator=choose_accelerator(TrainerConfig(accelerator=device)),
        devices=1,
        precision=config.trainer.precision,  # type: ignore[arg-type]
        plugins=[LightningEnvironment()],  # one process, also inside a SLURM job
        logger=False,
        enable_checkpointing=False,
        callbacks=[EvaluationLines()],
    )
    with any_cpu(config.trainer.precision):
        (metrics,) = trainer.test(make_task(config, data, trained.model), data, verbose=False)
    return dict(metrics) | data.baselines(), trained.notes
