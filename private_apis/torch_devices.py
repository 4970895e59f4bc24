"""What torch knows about the processor and the GPU, and tells only through private names."""

import torch
from torch import Tensor
from torch.optim import Optimizer


def onednn_has_bfloat16() -> bool:
    """Whether oneDNN, torch's library of CPU kernels, can compute in bfloat16 here.

    The public `torch.cpu.get_capabilities` lists the processor's instructions. It does not say
    which of them oneDNN needs, and it ignores the limit that ONEDNN_MAX_CPU_ISA sets.
    """
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def skip_graph_capture_check(optimizer: Optimizer) -> None:
    """Stop an optimizer of CPU weights from asking whether a CUDA graph is being recorded.

    To answer that, a CUDA build of torch looks for a driver at every step, which takes a tenth of
    a small model's step. No option of the optimizers turns the check off.
    """
    vars(optimizer)["_accelerator_graph_capture_health_check"] = lambda: None


def can_skip_steps(optimizer: Optimizer) -> bool:
    """Whether `skip_steps_while` works for this optimizer."""
    # The groups may come from a checkpoint, and the defaults are what this device was given.
    return all(options.get("fused") for options in (optimizer.defaults, *optimizer.param_groups))


def skip_steps_while(optimizer: Optimizer, flag: Tensor) -> None:
    """Make a fused optimizer change nothing while `flag`, a float32 scalar, is 1.

    The GPU reads the flag itself, so Python need not wait for it. This is how `GradScaler` skips a
    step that overflowed. No public argument of the optimizers does the same.
    """
    vars(optimizer)["found_inf"] = flag
