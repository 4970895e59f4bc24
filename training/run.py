"""One run: train, test the best checkpoint, and leave the results in a folder."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from math import ceil
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer

from handgrad.conf.schema import Config
from handgrad.errors import UserError, choose
from handgrad.gradients import Finding, GradientMonitor
from handgrad.gradients.diagnosis import with_one_remedy
from handgrad.gradients.summary import summary
from handgrad.gradients.watcher import name_filter
from handgrad.inputs.text.preparation import TextPreparation
from handgrad.models.building import source_of
from handgrad.models.fingerprint import Fingerprint, edited_layers
from handgrad.pages.filters import show_filters
from handgrad.pages.misclassified import show_mistakes
from handgrad.storage import files
from handgrad.storage.checkpoint import FORMAT_VERSION, Checkpoint, read_checkpoint
from handgrad.storage.sweeps import package_hash
from handgrad.training import ddp
from handgrad.training.assembly import assemble, choose_accelerator, engines_used
from handgrad.training.board import RESULT_EVENTS, RunLogger
from handgrad.training.checkpoints import AlreadyRead, Checkpoints
from handgrad.training.divergence import Diverged, StopOnDivergence
from handgrad.training.length import settle_length
from handgrad.training.precision import any_cpu
from handgrad.training.progress import Stopwatch, progress
from handgrad.training.samples import Samples
from handgrad.training.signals import Signals


class Run:
    """Making one checks every setting and reads the data. Only `fit` writes anything.

    Every process of a team makes one and calls `fit`, and the first one alone writes.
    """

    def __init__(
        self, config: Config, folders: Sequence[Path] = (), earlier: Checkpoint | None = None
    ) -> None:
        self.config = config
        self.accelerator = choose_accelerator(config.trainer)
        self.data, self.task = assemble(config, folders, self.accelerator, earlier)
        batches = len(self.data.train_dataloader()) / ddp.size()
        self._steps_an_epoch = ceil(batches / config.trainer.accumulate_grad_batches)
        settle_length(config.trainer, self.data.task, self._steps_an_epoch)
        self._source = source_of(config.model["name"], folders)
        self._code = Fingerprint.of(
            self.task.model, self.data.data_shape, config.model["name"], self._source
        )
        rising = {f"val/{name}": self.task.higher_is_better for name in self.task.metric_names}
        self._rising = choose(
            "trainer.monitor", config.trainer.monitor, {"val/loss": False} | rising
        )
        self.parameters = sum(parameter.numel() for parameter in self.task.parameters())
        self.findings: list[Finding] = []
        gradients = config.gradients
        name_filter(gradients.include, self.task)
        self._monitor = GradientMonitor(
            gradients.points, gradients.probes, gradients.include, verbose=False
        )
        self._stopwatch, self._signals = Stopwatch(), Signals()

    def require_same_code(self, start: Checkpoint) -> None:
        start.require_same_code(self._code)
        if edited_layers(self.task.loss) != start.content["edited_loss"]:
            raise UserError(
                f"the loss has changed since {start.path} was written: "
                "undo the edit, or train in a new run_dir"
            )
        if start.content.get("package", package_hash()) != package_hash():
            print("handgrad's own code has changed since this run began, and now trains it on")

    def fit(
        self, folder: Path, swept: Iterable[str] = (), start: dict[str, Any] | None = None
    ) -> dict[str, float]:
        """From the checkpoint `start`, if any. Validation and test metrics are the best one's."""
        settings = asdict(self.config)
        ddp.first(lambda: self._begin(folder, settings, fresh=start is None))
        logger = RunLogger(folder, first_step=start["global_step"] if start else 0)
        names = (*self.task.metric_names, "loss")
        shown = {f"test/{name}": f"test/{name}" for name in names}  # each result's tag
        shown |= {f"val/{name}": f"best/val_{name}" for name in names}
        logger.log_settings(settings | {"parameters": self.parameters}, shown.values(), swept)
        extras = {
            "format_version": FORMAT_VERSION,
            "config": settings,
            "fingerprint": self.data.fingerprint,
            "preparation": self.data.preparation.plain(),
            "code": asdict(self._code),
            "edited_loss": edited_layers(self.task.loss),
            "package": package_hash(),
        }
        checkpoints = Checkpoints(
            folder / files.CHECKPOINTS, self.config.trainer, self._rising, extras, self._signals
        )
        trainer = self._trainer(logger, checkpoints, start)

        with self._signals.deferred(), any_cpu(self.config.trainer.precision):
            self._train(trainer, folder, start)
            training = checkpoints.latest | {"train/seconds": self._stopwatch.seconds}
            training["train/epochs"] = trainer.current_epoch
            best = ddp.first(lambda: read_checkpoint(folder).content)
            self.task.load_state_dict(best["state_dict"])
            trainer.logger = None  # the curves end with training
            (validation,) = trainer.validate(self.task, self.data, verbose=False)
            (test,) = trainer.test(self.task, self.data, verbose=False)
            metrics = {
                **test,
                **self.data.baselines(),
                **validation,
                **training,
                "best/epoch": best["epoch"] + 1,
            }
            metrics["parameters"] = self.parameters
            for history in self._monitor.histories:
                metrics |= summary(history)

            def publish() -> None:
                step, data = trainer.global_step - 1, self.data
                model, test = self.task.model.eval(), data.splits["test"]
                if data.task == "classification":
                    show_mistakes(logger.experiment, model, data.preparation, test, step)
                show_filters(logger.experiment, model, test, step)
                logger.finalize("success")
                logger.log_results({tag: metrics[name] for name, tag in shown.items()}, step)
                files.write_json(folder / files.RECORD, self.record())
                files.write_json(folder / files.METRICS, metrics)

            ddp.first(publish)
        return metrics

    def _begin(self, folder: Path, settings: dict[str, Any], fresh: bool) -> None:
        outdated = [folder / files.METRICS, folder / files.DIAGNOSIS, *folder.glob(RESULT_EVENTS)]
        if fresh:
            outdated.append(folder / files.HISTORY.format(""))
        for path in outdated:
            path.unlink(missing_ok=True)
        for name, content in self._source.items():
            copy = folder / files.SOURCE / name
            if fresh or not copy.exists():
                with files.replacing(copy) as file:
                    file.write(content)
        files.write_yaml(folder / files.CONFIG, settings)
        files.write_json(folder / files.RECORD, self.record())

    def _train(self, trainer: Trainer, folder: Path, start: dict[str, Any] | None) -> None:
        """Writes the diagnosis, also if the run diverges."""
        diverged = None
        try:  # any path will do for Lightning: `AlreadyRead` answers
            trainer.fit(self.task, self.data, ckpt_path=start and __file__)  # type: ignore[arg-type]
        except Diverged as error:
            diverged = error
        self.findings = self._monitor.findings
        if diverged:  # the monitor's own is better only if a gradient failed before the loss did
            stop = diverged.finding
            kept = [f for f in self.findings if f.kind != stop.kind or f.step < stop.step]
            named = any(f.kind == stop.kind for f in kept)
            self.findings = with_one_remedy(kept if named else [*kept, stop])
        ddp.first(
            lambda: files.write_json(folder / files.DIAGNOSIS, list(map(asdict, self.findings)))
        )
        if diverged:
            ddp.first(lambda: files.write_json(folder / files.RECORD, self.record()))
            last = folder / files.CHECKPOINTS / "last.ckpt"
            good = f"the last good checkpoint is {last}" if last.exists() else "no epoch finished"
            raise UserError(f"{diverged}; {good}. Try {' '.join(self.findings[0].overrides)}")

    def record(self) -> dict[str, Any]:
        return {
            "engine": self.engine,
            "device": torch.cuda.get_device_name() if self.accelerator == "cuda" else "cpu",
            "processes": ddp.size(),
            "threads": torch.get_num_threads(),
            "seed": self.config.seed,
            "parameters": self.parameters,
            "fingerprint": self.data.fingerprint,
            "code": f"{package_hash()}-{self._code.short()}",
            "edited": list(edited_layers(self.task)),
            "versions": {name: version(name) for name in ("handgrad", "torch", "lightning")},
        }

    @property
    def engine(self) -> str:
        return engines_used(self.task.model)

    def _trainer(
        self, logger: RunLogger, checkpoints: Checkpoints, start: dict[str, Any] | None
    ) -> Trainer:
        config = self.config.trainer
        callbacks: list[Callback] = [progress(), self._stopwatch, checkpoints]
        if self.config.gradients.enabled:
            callbacks.append(self._monitor)
        callbacks.append(StopOnDivergence(self.config.optimizer.lr))
        if isinstance(self.data.preparation, TextPreparation):
            callbacks.append(Samples(self.data.preparation))
        trainer = Trainer(
            accelerator=self.accelerator,
            strategy="ddp" if ddp.size() > 1 else "auto",
            devices=config.devices,
            num_nodes=config.num_nodes,
            precision=config.precision,  # type: ignore[arg-type]
            max_epochs=int(config.max_epochs),
            gradient_clip_val=config.gradient_clip_val,
            gradient_clip_algorithm=config.gradient_clip_algorithm,
            accumulate_grad_batches=config.accumulate_grad_batches,
            log_every_n_steps=min(self._steps_an_epoch, 25),
            logger=logger,
            callbacks=callbacks,
            plugins=[ddp.Environment(), AlreadyRead(start or {})],
            use_distributed_sampler=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
        )
        # Its handler exits with 0 on SIGTERM, and under DDP sends a message that nobody awaits.
        vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None
        return trainer
