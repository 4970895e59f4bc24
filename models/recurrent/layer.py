"""The driver: torch.nn's recurrent interface (layers, directions, packing) for any cell."""

import warnings
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from handgrad.compiler.steps import Steps, equal_steps
from handgrad.errors import UserError, require_positive
from handgrad.models.layers.dropout import DROPOUT
from handgrad.models.recurrent.engines.bridge import autocasting
from handgrad.models.recurrent.module import WEIGHTS, RecurrentModule, State
from handgrad.private_apis.torch_modules import list_recurrent_weights


class RecurrentLayer(RecurrentModule, nn.RNNBase):
    """Subclass this and set `equations`. The arguments are `torch.nn.LSTM`'s, and two more.

    `engine` is "auto", "autograd", "manual" or "compiled". With `learn_initial_state`, a call
    without `hx` starts from parameters (`initial_h_l0`, ...) instead of zeros.

    It is an `nn.RNNBase` so that other code recognises it. None of that class's arithmetic runs.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
        *,
        engine: str = "auto",
        learn_initial_state: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, engine, learn_initial_state)
        require_positive(num_layers=num_layers)
        for name, flag in (("bias", bias), ("batch_first", batch_first)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be a bool, got {type(flag).__name__}")
        if (
            isinstance(dropout, bool)
            or not isinstance(dropout, Real)
            or not 0 <= float(dropout) <= 1
        ):
            raise UserError(f"dropout is a probability, from 0 to 1, got {dropout}")
        if dropout and num_layers == 1:
            warnings.warn("dropout acts between layers, and num_layers is 1", stacklevel=2)
        if not 0 <= proj_size < hidden_size:
            raise UserError(f"proj_size must be from 0 to {hidden_size - 1}, got {proj_size}")
        if proj_size and (len(self.equations.states) == 1 or "h_prev" in self.equations.arguments):
            raise UserError(
                f"proj_size needs a cell state apart from h, which {self.class_name} lacks"
            )
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        self.mode = self.twin.__name__ if self.twin else type(self).__name__
        directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            width = input_size if layer == 0 else len(directions) * self.state_sizes[0]
            for direction in directions:
                self.add_weights(f"_l{layer}{direction}", width, device, dtype)
        names = [
            [name + suffix for name in WEIGHTS if hasattr(self, name + suffix)]
            for suffix in self.suffixes
        ]
        list_recurrent_weights(self, names)
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """Nothing to do: only cuDNN wants its weights in one block of memory."""

    def forward(self, input: Tensor | PackedSequence, hx: State | None = None) -> tuple[Any, Any]:
        if torch.compiler.is_dynamo_compiling():  # stay out of the graph, as torch.nn's layers do
            return torch.compiler.disable(RecurrentLayer.forward)(self, input, hx)
        self.refuse_tracing(input.data if isinstance(input, PackedSequence) else input)
        if isinstance(input, PackedSequence):
            output, final = self._packed(input, hx)
        elif input.dim() == 3:
            output, final = self._batched(input, hx)
        elif input.dim() == 2:
            output, final = self._unbatched(input, hx)
        else:
            raise ValueError(f"{self.class_name}: expected 2-D or 3-D input, got {input.dim()}-D")
        return output, final[0] if len(final) == 1 else tuple(final)

    def _initial(self, hx: State | None, *batch: int) -> tuple[Tensor, ...] | None:
        return None if hx is None else self.check_state(hx, (len(self.suffixes), *batch))

    def _batched(self, input: Tensor, hx: State | None) -> tuple[Any, list[Tensor]]:
        x = input.transpose(0, 1) if self.batch_first else input  # (time, batch, features)
        time, batch, _ = x.shape
        rows, final = self._stack(
            x.flatten(0, 1), equal_steps(time, batch), self._initial(hx, batch)
        )
        output = rows.reshape(time, batch, rows.shape[1])
        return output.transpose(0, 1) if self.batch_first else output, final

    def _unbatched(self, input: Tensor, hx: State | None) -> tuple[Any, list[Tensor]]:
        initial = self._initial(hx)
        if initial is not None:
            initial = tuple(state.unsqueeze(1) for state in initial)
        output, final = self._stack(input, equal_steps(len(input), 1), initial)
        return output, [state.squeeze(1) for state in final]

    def _packed(self, input: PackedSequence, hx: State | None) -> tuple[Any, list[Tensor]]:
        """The rows are sorted by length, but hx and the final states keep the caller's order."""
        rows, batch_sizes, sort, unsort = input
        sizes = batch_sizes.numpy()
        if rows.dim() != 2 or sizes.sum() != len(rows) or (np.diff(sizes, append=0) > 0).any():
            raise RuntimeError(
                f"{self.class_name}: expected packed data of shape ({sizes.sum()}, features) and "
                f"batch sizes that never grow, got shape {tuple(rows.shape)}"
            )
        initial = self._initial(hx, int(sizes[0]))
        if initial and sort is not None:
            initial = tuple(state.index_select(1, sort) for state in initial)
        rows, final = self._stack(rows, Steps(sizes, unsort), initial)
        if unsort is not None:
            final = [state.index_select(1, unsort) for state in final]
        return PackedSequence(rows, batch_sizes, sort, unsort), final

    def _stack(
        self,
        x: Tensor,
        steps: Steps,
        initial: tuple[Tensor, ...] | None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Every layer and direction, over rows x. States are (layers · directions, batch, ·)."""
        self._check_rows(x)
        directions = 2 if self.bidirectional else 1
        finals = []
        for layer in range(self.num_layers):
            if layer > 0 and self.training and self.dropout:
                x = DROPOUT(self.engine, x, self.dropout)
            outputs = []
            for direction in range(directions):
                place = layer * directions + direction
                start = None if initial is None else [state[place] for state in initial]
                rows = steps.reverse(x) if direction else x
                h, final = self.run(self.suffixes[place], rows, steps, start)
                outputs.append(steps.reverse(h) if direction else h)
                finals.append(final)
            x = torch.cat(outputs, dim=1) if self.bidirectional else outputs[0]
        return x, [torch.stack(state) for state in zip(*finals, strict=True)]

    def _check_rows(self, x: Tensor) -> None:
        dtype = self.weight_ih_l0.dtype
        if x.dtype != dtype and not autocasting(x.device):
            raise ValueError(f"{self.class_name}: expected input of dtype {dtype}, got {x.dtype}")
        self.check_features(x)
