"""Making every layer of a model compute in the precision that was asked for."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from handgrad.devices.precision import has_float64, without_tf32
from handgrad.errors import UserError
from handgrad.models import RecurrentLayer
from handgrad.private_apis.torch_devices import onednn_has_bfloat16


def require_precision(precision: str, device: torch.device) -> None:
    if precision.startswith("64") and not has_float64(device):
        raise UserError(f"{device.type} has no float64, which precision {precision} needs: use cpu")


@contextmanager
def computing_in(precision: str, model: nn.Module, device: torch.device) -> Iterator[None]:
    """Within the block, torch's kernels follow Lightning's `precision` where they would not."""
    with ExitStack() as stack:
        stack.enter_context(without_tf32(device))
        if device.type == "cpu":
            stack.enter_context(_avoid_unsupported_kernels(precision))
        elif precision == "bf16-mixed":
            for layer in model.modules():
                if isinstance(layer, nn.RNNBase) and not isinstance(layer, RecurrentLayer):
                    stack.enter_context(_in_float32(layer, device))
        yield


def _avoid_unsupported_kernels(precision: str) -> AbstractContextManager[Any]:
    """Turn oneDNN off within the block, if it cannot compute in this mixed precision.

    Under autocast, torch.nn.LSTM calls oneDNN without checking that, and fails. Only bfloat16
    matters, because on a CPU Lightning uses it for both kinds of mixed precision.
    """
    uses_onednn = precision.endswith("mixed") and torch.backends.mkldnn.is_available()
    if uses_onednn and not onednn_has_bfloat16():
        return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    return nullcontext()


@contextmanager
def _in_float32(layer: nn.RNNBase, device: torch.device) -> Iterator[None]:
    """Keep one of torch.nn's recurrent layers out of autocast, as handgrad's keep their states.

    Autocast runs cuDNN's layers in float16 even when it was asked for bfloat16. There is no loss
    scaler then, so small gradients would become zero.
    """
    during_call = ExitStack()

    def before(layer: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        during_call.enter_context(torch.autocast(device.type, enabled=False))
        return _as_float32(args), {name: _as_float32(value) for name, value in kwargs.items()}

    def after(layer: nn.Module, args: Any, output: Any) -> None:
        during_call.close()

    with (
        layer.register_forward_pre_hook(before, with_kwargs=True),
        layer.register_forward_hook(after, always_call=True),
    ):
        yield


def _as_float32(value: Any) -> Any:
    """`value` is an input, which may be packed, or a state, or a tuple of those."""
    if isinstance(value, nn.utils.rnn.PackedSequence):
        return value.float()
    if isinstance(value, tuple | list):
        return tuple(_as_float32(item) for item in value)
    return value.float() if torch.is_tensor(value) and value.is_floating_point() else value
