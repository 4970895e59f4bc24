"""Settings for a whole process. Commands may change them; the library never does."""

import ctypes
import logging
import platform
import threading
import warnings

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


NEEDLESS = (
    "GPU available but not used",
    r".*isinstance\(treespec, LeafSpec\)",
    "You're resuming from a checkpoint that ended before",  # the batches go on from their place
    "The number of training batches",
    "Using `DistributedSampler`",
    "The `srun` command is available",
    "Be aware that when using `ckpt_path`",  # a run may be resumed with fewer callbacks
)


def _unless_disk_error(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writing thread also hands its error to the next caller, who reports it."""
    if not isinstance(failure.exc_value, OSError):
        threading.__excepthook__(failure)


def prepare_for_training() -> None:
    import lightning  # noqa: F401  # it sets its own log level, so it must come first

    for name in ("lightning.pytorch", "lightning.fabric"):  # tips and remarks that need no action
        logging.getLogger(name).setLevel(logging.WARNING)
    for remark in NEEDLESS:
        warnings.filterwarnings("ignore", remark)
    threading.excepthook = _unless_disk_error


def reuse_memory() -> None:
    """By default a step's large tensors go back to the system, and fault in again page by page.

    Call this once the data is read, so that what reading needed does go back.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 512 << 20)
