"""The callbacks that depend on when, and how, Lightning calls them."""

import signal

from lightning import Callback, Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

from handgrad.training import progress
from handgrad.training.signals import Signals


def short_trainer(*callbacks, **options):
    return Trainer(
        accelerator="cpu",
        max_epochs=2,
        limit_train_batches=2,
        limit_val_batches=1,
        limit_test_batches=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=list(callbacks),
        **options,
    )


def test_handgrad_handles_sigterm_in_every_stage():
    handlers = []

    class NoteHandler(Callback):
        def note(self, *args):
            handlers.append(signal.getsignal(signal.SIGTERM))

        on_train_batch_start = on_validation_batch_start = on_test_batch_start = note

    before = signal.getsignal(signal.SIGTERM)
    signals = Signals()
    trainer = short_trainer(signals, NoteHandler(), enable_progress_bar=False)
    with signals.deferred():
        ours = signal.getsignal(signal.SIGTERM)
        for stage in (trainer.fit, trainer.validate, trainer.test):
            stage(BoringModel())
    assert handlers == [ours] * 8
    assert signal.getsignal(signal.SIGTERM) == before != ours


def test_the_bar_counts_epochs_from_one(capsys):
    short_trainer(progress._Bar()).fit(BoringModel())
    shown = capsys.readouterr().out
    assert "epoch 2/2" in shown
    assert "Epoch" not in shown
