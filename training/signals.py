"""Ctrl-C and SIGTERM wait for the end of a step, so that the run can be saved where it stands."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from handgrad.training import ddp


@dataclass
class Signals:
    received: int = 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Exits with 128 plus the signal's number when the block ends. A second Ctrl-C ends it."""
        process = os.getpid()  # a loader's workers inherit the handler

        def note(number: int, frame: Any) -> None:
            if number == self.received == signal.SIGINT:
                raise KeyboardInterrupt
            if not self.received and ddp.rank() == 0 and os.getpid() == process:
                os.write(2, b"\nSaving after this step. Ctrl-C again stops at once.\n")
            self.received = self.received or number

        stopping = (
            (signal.SIGINT, signal.SIGTERM)
            if threading.current_thread() is threading.main_thread()
            else ()
        )
        before = {number: signal.signal(number, note) for number in stopping}
        try:
            yield
        except (
            RuntimeError,
            SystemExit,
        ):  # the signal may have ended a worker, or reached Lightning
            if not self.received:
                raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        if self.received:
            sys.exit(128 + self.received)
