"""Settings that affect a whole process. Only the commands change them, never library code."""

import ctypes
import logging
import platform
import threading
import warnings

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h

# Lightning's warnings that do not apply to a handgrad run, or that the user cannot act on.
NEEDLESS_WARNINGS = (
    "GPU available but not used",
    r".*isinstance\(treespec, LeafSpec\)",
    # handgrad's batches do go on from their place within the epoch.
    "You're resuming from a checkpoint that ended before",
    "The number of training batches",
    "Using `DistributedSampler`",
    "The `srun` command is available",
    # A run may be resumed with fewer callbacks.
    "Be aware that when using `ckpt_path`",
)


def _report_unless_disk_error(failure: threading.ExceptHookArgs) -> None:
    """TensorBoard's writing thread passes a disk error on to the main thread, which reports it."""
    if not isinstance(failure.exc_value, OSError):
        threading.__excepthook__(failure)


def prepare_for_training() -> None:
    """Silence Lightning's tips and needless warnings."""
    # Importing Lightning sets its log level, so the import must come before the change.
    import lightning  # noqa: F401

    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    threading.excepthook = _report_unless_disk_error


def reuse_memory() -> None:
    """Make glibc keep freed memory, so that the next training step can use it again.

    By default, a step's large tensors go back to the system, and the next step has to fetch them
    again page by page. Call this after the data is read, so that the memory for reading is freed.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 512 << 20)
