"""Machines whose NVIDIA GPU cannot be used, made of mocks and a fake list of PCI cards."""

import subprocess
from pathlib import Path

import pytest
import torch

from handgrad.devices import nvidia
from handgrad.devices.choice import choose_device, unused_gpu
from handgrad.errors import UserError

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]
CUDA_11 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch):
    """`smi` is what nvidia-smi prints. With a `capability`, CUDA starts and finds such a card."""

    def set_up(smi=None, cuda="13.0", capability=None, built=CUDA_13, card=None, visible=None):
        def run(command, **options):
            if smi is None:
                raise FileNotFoundError(command[0])
            return subprocess.CompletedProcess(command, 0, smi)

        monkeypatch.setattr(subprocess, "run", run)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
        monkeypatch.setattr(nvidia, "PCI_DEVICES", Path("pci"))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        if card:
            Path("pci/0").mkdir(parents=True)
            for name, text in zip(("vendor", "class"), card, strict=True):
                Path("pci/0", name).write_text(f"{text}\n")

    return set_up


OBSTACLES = {
    "built without CUDA.*Tesla T4.*install a CUDA build": {
        "smi": "Tesla T4, 580.65.06\n",
        "cuda": None,
    },
    "driver 535, too old.*install driver 580": {"smi": "Tesla T4, 535.104.05\n"},
    "does not start on the Tesla T4": {"smi": "Tesla T4, 535.104.05\n", "cuda": "12.6"},
    r"no kernels for the Tesla \(sm_70\).*an older CUDA": {"capability": (7, 0)},
    r"no kernels for the Tesla \(sm_120\).*a newer CUDA": {"capability": (12, 0), "built": CUDA_11},
    "no driver answers": {"card": ("0x10de", "0x030200")},
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_the_cause_is_named(machine, cause):
    machine(**OBSTACLES[cause])
    with pytest.raises(UserError, match=cause) as refusal:
        choose_device("gpu")
    assert choose_device("auto").type == "cpu"
    (note,) = unused_gpu("auto")
    assert note.partition("because ")[2] == str(refusal.value).partition("but ")[2]
    assert unused_gpu("cpu") == []


@pytest.mark.parametrize(
    ("capability", "built"),
    [
        ((7, 5), CUDA_13),
        ((8, 9), CUDA_13),
        ((9, 0), CUDA_13),
        ((13, 0), CUDA_13),
        ((9, 4), ["gfx942"]),
    ],
)
def test_a_card_that_the_build_covers_is_used(machine, capability, built):
    machine(capability=capability, built=built)
    assert choose_device("auto").type == choose_device("gpu").type == "cuda"
    assert unused_gpu("auto") == []


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ({}, "finds none"),
        ({"card": ("0x8086", "0x030000")}, "finds none"),
        ({"smi": "Tesla T4, 580.65.06\n", "visible": ""}, "CUDA_VISIBLE_DEVICES hides"),
    ],
)
def test_auto_is_silent_if_there_is_no_gpu_or_it_was_hidden(machine, description, cause):
    machine(**description)
    assert unused_gpu("auto") == []
    with pytest.raises(UserError, match=cause):
        choose_device("gpu")


def test_the_commands_say_why_they_use_the_cpu(handgrad, machine):
    machine(smi="Tesla T4, 535.104.05\n")
    trained = handgrad(
        "train", "model=mlp", "gradients=none", "trainer.max_epochs=1", "run_dir=run"
    )
    for printed in (trained.out, handgrad("evaluate", "run").err):
        assert printed.count("this runs on the CPU, because the Tesla T4 has driver 535") == 1
