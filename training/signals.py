"""Ctrl-C and SIGTERM wait for the end of a step, so that the run can be saved where it stands."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from lightning import Callback, LightningModule, Trainer

from handgrad.training import ddp


class Signals(Callback):
    """Notes a request to stop. The `Checkpoints` callback acts on it after the current step.

    Lightning installs its own SIGTERM handler whenever it begins to fit, validate or test. That
    handler exits with status 0, and under DDP it sends a message that no other rank waits for. So
    this callback puts handgrad's handler back as soon as each of those stages has started.
    """

    def __init__(self) -> None:
        self.received = 0  # the number of the first signal, or 0 if none has come
        self._process_id = os.getpid()

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold signals back until the block ends, then exit with 128 plus the signal's number.

        A second Ctrl-C ends the block at once.
        """
        previous_handlers = self._install_handlers()
        try:
            yield
        except (RuntimeError, SystemExit):
            # The signal may have ended a data loader's worker, or made Lightning exit.
            if not self.received:
                raise
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
        if self.received:
            sys.exit(128 + self.received)

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._install_handlers()

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._install_handlers()

    def on_test_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._install_handlers()

    def _install_handlers(self) -> dict[signal.Signals, Any]:
        """Return the handlers that were replaced. Python lets only the main thread set any."""
        if threading.current_thread() is not threading.main_thread():
            return {}
        stopping = (signal.SIGINT, signal.SIGTERM)
        return {number: signal.signal(number, self._note) for number in stopping}

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received:
            return
        self.received = number
        # A data loader's workers inherit this handler, and must not repeat the message.
        if ddp.rank() == 0 and os.getpid() == self._process_id:
            os.write(2, b"\nSaving after this step. Ctrl-C again stops at once.\n")
