"""The CUDA engine without a GPU: run in Triton's interpreter, and compiled ahead of time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from handgrad.compiler.cuda.buffers import Buffers
from handgrad.models import GRU, LSTM, PeepholeLSTM, Recurrent
from plain_cells import FORMULAS, Formula, Heads, Normalised, TwoProducts
from support import EveryOperation, schedule_of

triton = pytest.importorskip("triton")
persistent = pytest.importorskip("handgrad.compiler.cuda.persistent")
stepwise = pytest.importorskip("handgrad.compiler.cuda.stepwise")
writer = pytest.importorskip("handgrad.compiler.cuda.writer")

# The most kilobytes for one block, from NVIDIA's programming guide.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16"}


def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("kernel_checks.py")]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:]


def compile_for(capability, layer, form, dtype):
    schedule = schedule_of(layer)
    for stages in (schedule.forward, schedule.backward(schedule.everything)):
        buffers = Buffers(stages, schedule.step.shapes, True)
        if form == "persistent":
            assert persistent.Persistent().fits(buffers)
            kernels = [persistent.loop_kernel(buffers, False)]
        else:
            assert stepwise.Stepwise().fits(buffers)
            step, _ = stepwise.step_of(buffers, dtype, False)
            kernels = [stage for stage in step if isinstance(stage, writer.Kernel)]
        kinds = {
            "batch": "i32",
            "turn": "i32",
            "offsets": "*i64",
            "lengths": "*i64",
            "table": "*i64",
        }
        kinds |= {
            name: TYPES[dtype] for name, own in buffers.temporaries.items() if own.is_for_product
        }
        for kernel in kernels:
            function = writer.kernel_from(kernel.text)
            signature = {
                name: kinds.get(name, TYPES[dtype] if name.startswith("matrix") else "*fp32")
                for name in function.arg_names
            }
            target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
            options = {"num_warps": kernel.warps, "num_stages": 1}
            compiled = triton.compile(
                triton.compiler.ASTSource(function, signature), target, options
            )
            assert f".target sm_{capability}" in compiled.asm["ptx"]
            assert compiled.asm["cubin"]
            assert compiled.metadata.shared <= SHARED_MEMORY[capability] << 10


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_default_lstm_gets_a_whole_sequence_kernel(capability):
    compile_for(capability, LSTM(3, 64), "persistent", torch.float32)


CASES = {
    "largest LSTM": (lambda: LSTM(3, 128), "persistent", torch.float16),
    "odd GRU": (lambda: GRU(3, 50), "persistent", torch.bfloat16),
    "every operation": (lambda: EveryOperation(3, 16), "persistent", torch.float32),
    "normalised": (lambda: Recurrent(Normalised(3, 40)), "persistent", torch.float32),
    "powers": (lambda: Recurrent(Formula(FORMULAS["powers"])), "persistent", torch.float32),
    "peephole": (lambda: PeepholeLSTM(3, 650), "stepwise", torch.float32),
    "heads": (lambda: Recurrent(Heads(3, 512)), "stepwise", torch.float16),
    "two products": (lambda: Recurrent(TwoProducts(3, 1024)), "stepwise", torch.bfloat16),
}


@pytest.mark.parametrize(
    "capability",
    [pytest.param(c, marks=[] if c == 75 else pytest.mark.long) for c in SHARED_MEMORY],
)
@pytest.mark.parametrize("name", CASES)
def test_compiles_ahead_of_time(name, capability):
    make, form, dtype = CASES[name]
    compile_for(capability, make(), form, dtype)
