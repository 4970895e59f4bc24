"""What handgrad reads from the inside of Lightning's training loop."""

from lightning import Trainer


def batches_done_this_epoch(trainer: Trainer) -> int:
    """How many training batches of the current epoch are finished, also after resuming.

    A run that resumes within an epoch must skip that many batches. Lightning restores the count
    from the checkpoint, but shows it only through its loop objects, whose classes are private.
    The public `trainer.global_step` counts optimizer steps, and from the start of the run.
    """
    return trainer.fit_loop.epoch_loop.batch_progress.current.completed
