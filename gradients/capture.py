"""Hooks that look at one forward and backward pass, and change nothing."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _current_graph_task_id as current_backward_pass
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.rnn import PackedSequence

from handgrad.gradients.layers import ACTIVATIONS, WEIGHTED, View, describe
from handgrad.gradients.statistics import norms
from handgrad.models import RecurrentLayer
from handgrad.models.hand_derived import under_transform

MOST_CALLS = 64  # of one module in one pass


@dataclass
class RecurrentCall:
    name: str
    layer: Any
    input: Tensor | PackedSequence
    hx: Any
    gradients: dict[int, Tensor] = field(default_factory=dict)  # the output's, then the states'


class Capture:
    """Keeps the latest training pass through the layers whose weights are among `parameters`."""

    def __init__(self, model: nn.Module, parameters: Collection[Tensor]) -> None:
        self.views: list[View] = []
        self.recurrent: list[RecurrentCall] = []
        self._calls: Counter[str] = Counter()
        self._in_backward = self._after_ours = self._after_convolution = False
        self._handles = []
        for name, module in model.named_modules():
            if isinstance(module, (*WEIGHTED, *ACTIVATIONS, nn.RNNBase)):
                ours = any(parameter in parameters for parameter in module.parameters())
                hook = partial(self._forward, name or type(module).__name__.lower(), ours)
                self._handles.append(module.register_forward_hook(hook, with_kwargs=True))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __deepcopy__(self, memo: Any) -> "Capture":
        """A copy of the model, made while the hooks are on, reports to nobody."""
        return Capture(nn.Module(), ())

    def __reduce__(self) -> Any:
        return Capture, (nn.Module(), ())

    def _forward(
        self, name: str, ours: bool, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        if torch.compiler.is_compiling():  # breaking its graph would change the arithmetic
            return
        if (
            not (self._handles and torch.is_grad_enabled())
            or current_backward_pass() != -1
            or under_transform()
        ):
            return  # validation, or the repeat that activation checkpointing makes
        if self._in_backward:  # a new pass: another micro-batch, or another optimizer's turn
            self.views, self.recurrent, self._in_backward = [], [], False
            self._calls.clear()
        if not isinstance(module, ACTIVATIONS):  # those belong to whoever owns the layer before
            self._after_ours, self._after_convolution = ours, hasattr(module, "kernel_size")
        self._calls[name] += 1
        if not self._after_ours or self._calls[name] > MOST_CALLS:
            return
        name = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
        if isinstance(module, nn.RNNBase):
            given = dict(zip(("input", "hx"), args, strict=False)) | kwargs
            self._recurrent(
                RecurrentCall(name, module, *_copied((given.get("input"), given.get("hx")))), output
            )
        elif torch.is_tensor(output) and output.is_floating_point() and output.numel():
            self.views.append(
                view := describe(name, module, output.detach(), self._after_convolution)
            )
            if isinstance(module, WEIGHTED):
                self._on_gradient(
                    output, lambda delta: setattr(view.layer, "delta", norms([delta]).item())
                )

    def _recurrent(self, call: RecurrentCall, result: Any) -> None:
        if type(call.layer).forward not in _KNOWN_INTERFACES or is_parametrized(call.layer):
            return
        output, final = result
        tensors = [output.data if isinstance(output, PackedSequence) else output]
        tensors += final if isinstance(final, tuple) else [final]
        for place, tensor in enumerate(tensors):
            self._on_gradient(tensor, partial(call.gradients.__setitem__, place))
        self.recurrent.append(call)

    def _on_gradient(self, tensor: Tensor, receive: Callable[[Tensor], None]) -> None:
        # A view loses its hook when it is edited in place, and the tensor behind it does not.
        base = tensor._base
        whole = base is not None and base.numel() == tensor.numel() and base.is_contiguous()
        watched = base if base is not None and whole and base.grad_fn else tensor
        layout = None if watched is tensor else (tensor.shape, tensor.stride())

        def hook(gradient: Tensor | None) -> None:
            self._in_backward = True
            if gradient is not None:
                gradient = gradient.detach()
                receive(gradient.contiguous().as_strided(*layout) if layout else gradient)

        if watched.requires_grad:
            watched.register_hook(hook)


def _copied(value: Any) -> Any:
    """Safe from a loop that refills its input before the probe."""
    if isinstance(value, PackedSequence):
        return value._replace(data=_copied(value.data))
    if isinstance(value, tuple | list):
        return tuple(map(_copied, value))
    return None if value is None else value.detach().clone()


_KNOWN_INTERFACES = [kind.forward for kind in (RecurrentLayer, nn.RNN, nn.GRU, nn.LSTM)]
