"""One run: train, test the best checkpoint, and leave the results in a folder."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from math import ceil
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping

from handgrad.conf.schema import Config
from handgrad.errors import UserError, choose
from handgrad.gradients import Finding, GradientMonitor
from handgrad.gradients.diagnosis import with_one_remedy
from handgrad.gradients.summary import summary
from handgrad.gradients.watcher import name_filter
from handgrad.storage import files
from handgrad.storage.checkpoint import FORMAT_VERSION
from handgrad.storage.preparation import TextPreparation
from handgrad.training.assembly import assemble, choose_accelerator, engines_used
from handgrad.training.board import RunLogger
from handgrad.training.checkpoints import SafeCheckpointIO, best_and_last
from handgrad.training.divergence import Diverged, StopOnDivergence
from handgrad.training.gallery import Samples, show_model
from handgrad.training.progress import Stopwatch, progress


@contextmanager
def _signals_passed_on(trainer: Trainer) -> Iterator[None]:
    """Lightning exits with 1 on Ctrl-C, and with 0, as if it had finished, on SIGTERM."""
    try:
        yield
    except SystemExit:
        if trainer.received_sigterm:
            raise SystemExit(143) from None
        raise KeyboardInterrupt from None


class Run:
    """Making one checks every setting and reads the data. Only `fit` writes anything."""

    def __init__(self, config: Config, folders: Sequence[Path] = ()) -> None:
        self.config = config
        self.accelerator = choose_accelerator(config.trainer)
        self.data, self.task = assemble(config, folders)
        better = "max" if self.task.higher_is_better else "min"
        modes = {"val/loss": "min"} | {f"val/{name}": better for name in self.task.metric_names}
        self.mode = choose("trainer.monitor", config.trainer.monitor, modes)
        self.parameters = sum(parameter.numel() for parameter in self.task.parameters())
        self.findings: list[Finding] = []
        gradients = config.gradients
        name_filter(gradients.include, self.task)
        self._monitor = GradientMonitor(
            gradients.points, gradients.probes, gradients.include, verbose=False
        )
        self._stopwatch = Stopwatch()

    def fit(self, folder: Path, swept: Iterable[str] = ()) -> dict[str, float]:
        """Returns the metrics, which for validation and test are the best checkpoint's."""
        settings = asdict(self.config)
        files.write_yaml(folder / files.CONFIG, settings)
        logger = RunLogger(folder)
        names = (*self.task.metric_names, "loss")
        shown = {f"test/{name}": f"test/{name}" for name in names}  # each result's tag
        shown |= {f"val/{name}": f"best/val_{name}" for name in names}
        logger.log_settings(settings | {"parameters": self.parameters}, shown.values(), swept)
        trainer = self._trainer(folder, logger, settings)

        self._train(trainer, folder)
        training = {f"train/{n}": trainer.callback_metrics[f"train/{n}"].item() for n in names}
        training["train/seconds"] = self._stopwatch.seconds
        training["train/epochs"] = trainer.current_epoch

        best = torch.load(folder / files.CHECKPOINTS / "best.ckpt", "cpu", weights_only=True)
        self.task.load_state_dict(best["state_dict"])
        trainer.logger = None  # the curves end with training
        (validation,) = trainer.validate(self.task, self.data, verbose=False)
        (test,) = trainer.test(self.task, self.data, verbose=False)
        metrics = {**test, **validation, **training, "best/epoch": best["epoch"] + 1}
        metrics["parameters"] = self.parameters
        for history in self._monitor.histories:
            metrics |= summary(history)
        logger.log_metrics(
            {tag: metrics[name] for name, tag in shown.items()}, best["global_step"] - 1
        )
        preparation, tested = self.data.preparation, self.data.parts["test"]
        show_model(logger.experiment, self.task.model, preparation, tested, best["global_step"] - 1)
        logger.finalize("success")
        files.write_json(folder / files.METRICS, metrics)
        return metrics

    def _train(self, trainer: Trainer, folder: Path) -> None:
        """Writes the diagnosis, also if the run diverges."""
        diverged = None
        try:
            with _signals_passed_on(trainer):
                trainer.fit(self.task, self.data)
        except Diverged as error:
            diverged = error
        self.findings = self._monitor.findings
        if diverged:  # the monitor's own is better only if a gradient failed before the loss did
            stop = diverged.finding
            kept = [f for f in self.findings if f.kind != stop.kind or f.step < stop.step]
            named = any(f.kind == stop.kind for f in kept)
            self.findings = with_one_remedy(kept if named else [*kept, stop])
        files.write_json(folder / files.RECORD, self.record())
        files.write_json(folder / files.DIAGNOSIS, list(map(asdict, self.findings)))
        if diverged:
            last = folder / files.CHECKPOINTS / "last.ckpt"
            good = f"the last good checkpoint is {last}" if last.exists() else "no epoch finished"
            raise UserError(f"{diverged}; {good}. Try {' '.join(self.findings[0].overrides)}")

    def record(self) -> dict[str, Any]:
        device = torch.cuda.get_device_name() if self.accelerator == "cuda" else "cpu"
        return {
            "engine": self.engine,
            "device": device,
            "threads": torch.get_num_threads(),
            "parameters": self.parameters,
            "versions": {name: version(name) for name in ("handgrad", "torch", "lightning")},
        }

    @property
    def engine(self) -> str:
        return engines_used(self.task.model)

    def _trainer(self, folder: Path, logger: RunLogger, settings: dict[str, Any]) -> Trainer:
        config = self.config.trainer
        callbacks: list[Callback] = [progress(), self._stopwatch]
        callbacks += best_and_last(folder / files.CHECKPOINTS, config.monitor, self.mode)
        if config.patience:
            callbacks.append(
                EarlyStopping(config.monitor, patience=config.patience, mode=self.mode)
            )
        if self.config.gradients.enabled:
            callbacks.append(self._monitor)
        callbacks.append(StopOnDivergence(self.config.optimizer.lr))
        if isinstance(self.data.preparation, TextPreparation):
            callbacks.append(Samples(self.data.preparation))
        extras = {
            "format_version": FORMAT_VERSION,
            "config": settings,
            "fingerprint": self.data.fingerprint,
        }
        extras["preparation"] = self.data.preparation.plain()
        steps = ceil(len(self.data.train_dataloader()) / config.accumulate_grad_batches)
        return Trainer(
            accelerator=self.accelerator,
            devices=config.devices,
            precision=config.precision,  # type: ignore[arg-type]
            max_epochs=config.max_epochs,
            gradient_clip_val=config.gradient_clip_val,
            gradient_clip_algorithm=config.gradient_clip_algorithm,
            accumulate_grad_batches=config.accumulate_grad_batches,
            log_every_n_steps=min(steps, 25),
            logger=logger,
            callbacks=callbacks,
            plugins=[SafeCheckpointIO(extras)],
            default_root_dir=folder,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )
