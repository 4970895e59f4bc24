"""Hooks that look at one forward and backward pass, and change nothing."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.nn.utils.rnn import PackedSequence

from handgrad.gradients.layers import ACTIVATIONS, WEIGHTED, LocalLayer, describe
from handgrad.gradients.statistics import norms
from handgrad.models import Recurrent, RecurrentLayer
from handgrad.models.around_cells import modules_outside_cells
from handgrad.models.hand_derived import under_transform
from handgrad.models.recurrent.plain.nested import mapped, tensors
from handgrad.private_apis.torch_autograd import NO_BACKWARD_PASS, current_backward_pass
from handgrad.private_apis.torch_gradients import base_of

RECORDED: tuple[Any, ...] = (*WEIGHTED, *ACTIVATIONS, nn.RNNBase, Recurrent)
# If one pass calls a module more often than this, the later calls are not recorded.
MOST_CALLS = 64
# A subclass with a forward method of its own may take and return anything, so it is not recorded.
KNOWN_FORWARDS = [kind.forward for kind in (Recurrent, RecurrentLayer, nn.RNN, nn.GRU, nn.LSTM)]


@dataclass
class RecurrentCall:
    """What a recurrent layer was given, and the gradients that came back to its results."""

    name: str
    layer: Any
    input: Tensor | PackedSequence
    hx: Any
    # By the result's place: 0 is the output, and the final states follow it.
    gradients: dict[int, Tensor] = field(default_factory=dict)


class Capture:
    """Keeps the latest training pass through the layers whose weights are among `parameters`."""

    def __init__(self, model: nn.Module, parameters: Collection[Tensor]) -> None:
        self.layers: list[LocalLayer] = []
        self.recurrent: list[RecurrentCall] = []
        self._calls: Counter[str] = Counter()
        self._backward_began = False
        # These two describe the layer with weights that ran last.
        self._after_watched = False
        self._after_convolution = False
        self._handles = []
        for name, module in modules_outside_cells(model).items():
            if isinstance(module, RECORDED):
                watched = any(parameter in parameters for parameter in module.parameters())
                hook = partial(self._after_forward, name or type(module).__name__.lower(), watched)
                self._handles.append(module.register_forward_hook(hook, with_kwargs=True))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __deepcopy__(self, memo: Any) -> "Capture":
        """Copying a model copies its hooks. The copies get an empty Capture that does nothing."""
        return Capture(nn.Module(), ())

    def __reduce__(self) -> Any:
        """Pickling a model does the same."""
        return Capture, (nn.Module(), ())

    def _after_forward(
        self, name: str, watched: bool, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> Any:
        """The result, unless it is None, takes the place of the module's output."""
        # Recording would break torch.compile's graph, and that would change the arithmetic.
        if torch.compiler.is_compiling():
            return None
        if not self._handles or not _is_training_pass():
            return None
        if self._backward_began:
            # This is a new pass, for another micro-batch or another optimizer.
            self.layers = []
            self.recurrent = []
            self._calls.clear()
            self._backward_began = False

        # An activation has no weights, so it is watched if the layer before it is.
        if not isinstance(module, ACTIVATIONS):
            self._after_watched = watched
            self._after_convolution = hasattr(module, "kernel_size")
        self._calls[name] += 1
        calls = self._calls[name]
        if not self._after_watched or calls > MOST_CALLS:
            return None

        if calls > 1:
            name = f"{name}#{calls}"
        if isinstance(module, nn.RNNBase | Recurrent):
            return self._record_recurrent(name, module, args, kwargs, output)
        if torch.is_tensor(output) and output.is_floating_point() and output.numel() > 0:
            self._record_layer(name, module, output)
        return None

    def _record_layer(self, name: str, module: nn.Module, output: Tensor) -> None:
        local = describe(name, module, output.detach(), self._after_convolution)
        self.layers.append(local)

        def keep_delta(delta: Tensor) -> None:
            local.layer.delta = norms([delta]).item()

        if isinstance(module, WEIGHTED):
            self._on_gradient(output, keep_delta)

    def _record_recurrent(
        self, name: str, layer: nn.Module, args: Any, kwargs: Any, result: Any
    ) -> Any:
        if type(layer).forward not in KNOWN_FORWARDS or is_parametrized(layer):
            return None
        output, final = result
        if not isinstance(output, Tensor | PackedSequence):  # a plain cell with several outputs
            return None
        names = ("input", "state" if isinstance(layer, Recurrent) else "hx")
        given = dict(zip(names, args, strict=False)) | kwargs
        call = RecurrentCall(name, layer, *(_copied(given.get(key)) for key in names))
        self.recurrent.append(call)

        def keep_gradient(place: int, gradient: Tensor) -> None:
            call.gradients[place] = gradient

        if isinstance(layer, Recurrent):
            # The Python loop's final state also feeds its last output. A copy gets only the
            # gradient that comes from outside the layer.
            final = mapped(lambda state: state.clone() if state.grad_fn else state, final)
        rows = output.data if isinstance(output, PackedSequence) else output
        for place, tensor in enumerate([rows, *tensors(final)]):
            if tensor.grad_fn is not None:
                self._on_gradient(tensor, partial(keep_gradient, place))
        return output, final

    def _on_gradient(self, tensor: Tensor, receive: Callable[[Tensor], None]) -> None:
        """Have the backward pass call `receive` with the tensor's gradient."""
        hooked = _tensor_to_hook(tensor)
        on_base = hooked is not tensor
        shape, stride = tensor.shape, tensor.stride()

        def hook(gradient: Tensor | None) -> None:
            self._backward_began = True
            if gradient is None:
                return
            gradient = gradient.detach()
            if on_base:
                # Arrange the base's gradient as the view arranges the base's values.
                gradient = gradient.contiguous().as_strided(shape, stride)
            receive(gradient)

        if hooked.requires_grad:
            hooked.register_hook(hook)


def _is_training_pass() -> bool:
    """Whether the forward pass that is running is one that the optimizer will learn from.

    Validation runs without gradients. Activation checkpointing repeats a forward pass in the
    middle of a backward pass. Under torch.func or a tracer, the tensors cannot be read.
    """
    in_backward_pass = current_backward_pass() != NO_BACKWARD_PASS
    return torch.is_grad_enabled() and not in_backward_pass and not under_transform()


def _tensor_to_hook(tensor: Tensor) -> Tensor:
    """The tensor itself, or its base if it is a view of the whole of another tensor.

    A view loses its hook when it is edited in place, and its base does not.
    """
    base = base_of(tensor)
    if base is None or base.grad_fn is None:
        return tensor
    if base.numel() == tensor.numel() and base.is_contiguous():
        return base
    return tensor


def _copied(value: Any) -> Any:
    """A copy of an input or a state, since a loop may refill the original before it is measured."""
    if isinstance(value, PackedSequence):
        return value._replace(data=_copied(value.data))
    return mapped(lambda tensor: tensor.detach().clone(), value)
