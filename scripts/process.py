"""Settings for a whole process. Commands may change them; the library never does."""

import ctypes
import logging
import platform
import warnings

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def prepare_for_training() -> None:
    """Call this after importing Lightning, which sets its own log level."""
    for name in ("lightning.pytorch", "lightning.fabric"):  # tips and remarks that need no action
        logging.getLogger(name).setLevel(logging.WARNING)
    for remark in ("GPU available but not used", r".*isinstance\(treespec, LeafSpec\)"):
        warnings.filterwarnings("ignore", remark)
    if platform.libc_ver()[0] == "glibc":
        # By default a step's tensors go back to the system, and fault in again page by page.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 512 << 20)
