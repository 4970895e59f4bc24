"""One of the processes that `supervisor.supervise` starts.

Its `RunRequest` arrives pickled on standard input. Its one argument names the file in which to
leave the message of a `UserError`, so that the supervisor can print it once for all the workers.
"""

import os
import pickle
import sys
import threading
from contextlib import suppress
from pathlib import Path

from handgrad.errors import UserError
from handgrad.training.job import execute


def main(error_file: Path) -> None:
    request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_supervisor, args=[error_file], daemon=True).start()
    try:
        execute(request)
    except UserError as error:
        _report(error, error_file)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _end_with_the_supervisor(error_file: Path) -> None:
    # This read returns when the pipe closes, which happens even if the supervisor is killed.
    os.read(0, 1)
    with suppress(OSError):
        error_file.parent.rmdir()  # A killed supervisor cannot remove its temporary folder.
    os._exit(1)


def _report(error: UserError, error_file: Path) -> None:
    try:
        with error_file.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(str(error))
    except FileExistsError:
        pass  # Another worker has reported first.
    except OSError:
        # The disk may be full, and that may be the very error to report.
        print(f"error: {error}", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
