import pytest
from lightning import Callback, Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

from handgrad.private_apis.lightning import batches_done_this_epoch


class Counter(Callback):
    def __init__(self):
        self.counts = []

    def on_train_batch_start(self, trainer, task, batch, index):
        self.counts.append(batches_done_this_epoch(trainer))


class SaveWithinTheSecondEpoch(Callback):
    def on_train_batch_end(self, trainer, task, outputs, batch, index):
        if (trainer.current_epoch, index) == (1, 1):
            trainer.save_checkpoint("middle.ckpt", weights_only=False)


def fit(*callbacks, ckpt_path=None):
    Trainer(
        accelerator="cpu",
        max_epochs=2,
        limit_train_batches=4,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=list(callbacks),
    ).fit(BoringModel(), ckpt_path=ckpt_path)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_the_count_restarts_with_each_epoch_and_survives_resuming():
    whole, resumed = Counter(), Counter()
    fit(whole, SaveWithinTheSecondEpoch())
    assert whole.counts == [0, 1, 2, 3, 0, 1, 2, 3]
    fit(resumed, ckpt_path="middle.ckpt")
    assert resumed.counts == [2, 3]
