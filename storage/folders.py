"""Run folders. Each is claimed by exactly one run, and no run overwrites another."""

import os
import re
import secrets
from datetime import datetime
from pathlib import Path

from handgrad.errors import UserError

OUTPUTS = Path("outputs")


def claim(name: str, run_dir: str | Path | None, marker: str) -> Path:
    """Make `run_dir`, or else a new folder in outputs/<name>/, with the empty file `marker`."""
    if run_dir is None:
        unique = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"
        run_dir = OUTPUTS / safe_name(name) / unique
    folder = Path(run_dir).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
        (folder / marker).touch(exist_ok=False)  # of two runs that got this far, one wins
    except FileExistsError:
        raise UserError(f"{folder} is in use: choose a new or empty run_dir") from None
    except OSError as error:
        raise UserError(
            f"cannot write to {folder} ({error.strerror}): choose another run_dir"
        ) from None
    return folder


def cache_folder() -> Path:
    """Where downloads are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "handgrad"


def safe_name(text: str) -> str:
    """`text` as a single file name that any system takes."""
    return re.sub(r"[^\w.,=+-]+", "_", text).strip(".")[:60] or "_"
