"""torch.nn's recurrent interface, for any `Equations`."""

import warnings
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from handgrad.errors import UserError, require_positive
from handgrad.models.recurrent.driver import Rows, outside_compiled_graph, through_layers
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
        return outside_compiled_graph(self._forward, input, hx)

    def _forward(self, input: Tensor | PackedSequence, hx: State | None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            if input.data.dim() != 2:
                raise RuntimeError(
                    f"{self.class_name}: expected 2-D packed data, got {input.data.dim()}-D"
                )
        elif input.dim() not in (2, 3):
            raise ValueError(f"{self.class_name}: expected 2-D or 3-D input, got {input.dim()}-D")
        is_batched = isinstance(input, PackedSequence) or input.dim() == 3
        rows = Rows.of(self, input, self.batch_first, is_batched)
        initial = None
        if hx is not None:  # each is (layers · directions, batch, size)
            batch = (rows.steps.batch,) if rows.is_batched else ()
            given = self.check_state(hx, (len(self.suffixes), *batch))
            initial = [rows.state_in(state, axis=1) for state in given]
        self._check_rows(rows.x)

        def run(place: int, x: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
            start = None if initial is None else [state[place] for state in initial]
            return self.run(self.suffixes[place], x, rows.steps, start)

        dropout = self.dropout if self.training else 0
        output, finals = through_layers(
            run, rows, self.num_layers, self.bidirectional, dropout, self.engine
        )
        final = [rows.state_out(torch.stack(state), axis=1) for state in zip(*finals, strict=True)]
        return rows.output(output), final[0] if len(final) == 1 else tuple(final)

    def _check_rows(self, x: Tensor) -> None:
        dtype = self.weight_ih_l0.dtype
        if x.dtype != dtype and not autocasting(x.device):
            raise ValueError(f"{self.class_name}: expected input of dtype {dtype}, got {x.dtype}")
        self.check_features(x)
