"""The CUDA engine without a GPU: run in Triton's interpreter, and compiled ahead of time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from handgrad.models import GRU, LSTM, PeepholeLSTM
from handgrad.models.recurrent.engines.guard import examine
from support import EveryOperation

triton = pytest.importorskip("triton")
launch = pytest.importorskip("handgrad.compiler.cuda.launch")

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10}  # the most for one block, from NVIDIA's guide
TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}


def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("kernel_checks.py")]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("kind", "hidden", "dtype", "persistent"),
    [
        (LSTM, 64, torch.float32, True),
        (LSTM, 128, torch.bfloat16, True),
        (GRU, 50, torch.float16, True),
        (EveryOperation, 16, torch.float32, True),
        (PeepholeLSTM, 650, torch.float32, False),
        (GRU, 1024, torch.bfloat16, False),
    ],
)
def test_compiles_ahead_of_time(kind, hidden, dtype, persistent, capability, is_backward):
    form = launch.KernelSpec(
        examine(kind.equations).programs, is_backward, True, hidden, dtype, persistent
    )
    kernel = launch.kernels.backward if is_backward else launch.kernels.forward
    constants = form.constants()
    kinds = dict.fromkeys(("ax", "product", "W_hh", "operand", "dax", "dah"), TYPES[dtype])
    kinds |= dict.fromkeys(("first", "last", "batch", "hidden"), "i32") | {
        "plane": "i64",
        "offsets": "*i64",
    }
    kinds |= dict.fromkeys(constants, "constexpr")
    signature = {name: kinds.get(name, "*fp32") for name in kernel.arg_names}
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    source = triton.compiler.ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, target, form.options())
    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY[capability]
