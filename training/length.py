"""How long a run on the user's own data lasts, unless the user says."""

from math import ceil

from handgrad.conf.schema import TrainerConfig

FEWEST_STEPS = 1500
MOST_EPOCHS = 400
USUAL_EPOCHS = {"language modelling": 5}  # 30 for any other task
USUAL_PATIENCE = {"forecasting": 5}  # 10 for any other


def settle_length(trainer: TrainerConfig, task: str, steps_an_epoch: int) -> None:
    """Replace `auto` by numbers. A small data set gets more epochs, and patience in proportion."""
    usual = USUAL_EPOCHS.get(task, 30)
    if trainer.max_epochs == "auto":
        trainer.max_epochs = max(usual, min(ceil(FEWEST_STEPS / steps_an_epoch), MOST_EPOCHS))
        stretch = trainer.max_epochs / usual
    else:
        stretch = 1
    if trainer.patience == "auto":
        trainer.patience = round(stretch * USUAL_PATIENCE.get(task, 10))
