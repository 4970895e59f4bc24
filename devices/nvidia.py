"""Why PyTorch cannot use a machine's NVIDIA GPU, and what to install so that it can."""

import os
import re
import subprocess
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

BUILDS = "https://pytorch.org/get-started/locally/"
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA

# Linux lists the machine's cards here, whether or not they have a driver.
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_VENDOR, DISPLAY_CLASS = "0x10de", "0x03"


class Card(NamedTuple):
    name: str
    driver: int  # the major version


def is_usable() -> bool:
    # torch's own warnings are several lines long. `obstacle` says the same in one.
    with warnings.catch_warnings(action="ignore"):
        return torch.cuda.is_available() and _has_kernels()


def is_hidden() -> bool:
    """Whether the user, or a cluster's scheduler, has told CUDA to show no GPU."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")


def obstacle() -> str | None:
    """The cause and its fix, if the GPU is not usable. None if there is no sign of any GPU."""
    if is_hidden():
        return "CUDA_VISIBLE_DEVICES hides every GPU: unset it"
    if torch.cuda.is_available():
        return _lacks_kernels()
    card = _ask_the_driver()
    if card is None:
        if _has_card():
            return "no driver answers for the NVIDIA card: install one, so that nvidia-smi runs"
        return None
    if torch.version.cuda is None:
        return (
            f"PyTorch {torch.__version__} was built without CUDA, and cannot use the {card.name}: "
            f"install a CUDA build from {BUILDS}"
        )
    needed = OLDEST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    if card.driver < needed:
        return (
            f"the {card.name} has driver {card.driver}, too old for PyTorch's CUDA "
            f"{torch.version.cuda}: install driver {needed} or later, or a build for an older CUDA "
            f"from {BUILDS}"
        )
    return (
        f"CUDA {torch.version.cuda} does not start on the {card.name} with driver {card.driver}: "
        "check CUDA_VISIBLE_DEVICES, and restart the machine if the driver was just updated"
    )


def _architectures(kind: str) -> list[tuple[int, int]]:
    """The compute capabilities that this build has code for. "sm_86" stands for (8, 6)."""
    numbers = re.findall(rf"{kind}_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return [divmod(int(number), 10) for number in numbers]


def _has_kernels() -> bool:
    compiled, portable = _architectures("sm"), _architectures("compute")
    if not compiled and not portable:
        return True  # AMD's GPUs also appear as CUDA, and have other names.
    card = torch.cuda.get_device_capability()
    # Compiled code runs on later cards of its own generation, and portable code on all later ones.
    if any(built[0] == card[0] and built <= card for built in compiled):
        return True
    return any(built <= card for built in portable)


def _lacks_kernels() -> str:
    major, minor = torch.cuda.get_device_capability()
    is_too_new = all(built < (major, minor) for built in _architectures("sm"))
    return (
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()} "
        f"(sm_{major}{minor}): install a build for {'a newer' if is_too_new else 'an older'} CUDA "
        f"from {BUILDS}"
    )


def _ask_the_driver() -> Card | None:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    first = re.match(r"(.+), (\d+)\.", answer.stdout)
    return Card(first[1], int(first[2])) if first else None


def _has_card() -> bool:
    for vendor in PCI_DEVICES.glob("*/vendor"):
        with suppress(OSError):
            is_display = vendor.with_name("class").read_text().startswith(DISPLAY_CLASS)
            if is_display and vendor.read_text().strip() == NVIDIA_VENDOR:
                return True
    return False
