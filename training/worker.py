"""One of the processes that `cluster.supervise` starts. Its job comes on standard input."""

import os
import pickle
import sys
import threading

from handgrad.errors import UserError
from handgrad.training.job import execute


def _end_with_the_supervisor() -> None:
    os.read(0, 1)  # returns when the pipe closes, even if the supervisor was killed
    os._exit(1)


if __name__ == "__main__":
    job = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
    try:
        execute(job)
    except UserError as error:
        os.write(int(sys.argv[1]), f"{error}\n".encode(errors="backslashreplace")[:4000])
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
