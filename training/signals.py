"""Ctrl-C and SIGTERM wait for the end of a step, so that the run can be saved where it stands."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class Signals:
    received: int = 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Exits with 128 plus the signal's number when the block ends. A second Ctrl-C ends it."""

        def note(number: int, frame: Any) -> None:
            if number == self.received == signal.SIGINT:
                raise KeyboardInterrupt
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
