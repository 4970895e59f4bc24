"""What every recurrent layer shares: any input as rows, stacked layers, and both directions."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from handgrad.compiler.steps import Steps, equal_steps
from handgrad.models.layers.dropout import DROPOUT

Final = TypeVar("Final")
Result = TypeVar("Result")
_uncompiled: list[Callable[..., Any]] = []


class Rows(NamedTuple):
    """An input as all of the first step's rows, then all of the second step's, and so on."""

    x: Tensor  # (rows, features)
    steps: Steps
    is_batched: bool
    batch_first: bool
    packed: PackedSequence | None = None

    @staticmethod
    def of(
        layer: nn.Module, input: Tensor | PackedSequence, batch_first: bool, is_batched: bool
    ) -> "Rows":
        refuse_tracing(layer, input.data if isinstance(input, PackedSequence) else input)
        if isinstance(input, PackedSequence):
            sizes = input.batch_sizes.numpy()
            if sizes.sum() != len(input.data) or (np.diff(sizes, append=0) > 0).any():
                raise RuntimeError(
                    f"{type(layer).__name__}: expected packed data of shape ({sizes.sum()}, "
                    f"features) and batch sizes that never grow, got {tuple(input.data.shape)}"
                )
            return Rows(input.data, Steps(sizes, input.unsorted_indices), True, False, input)
        if not is_batched:
            return Rows(input, equal_steps(len(input), 1), False, False)
        x = input.transpose(0, 1) if batch_first else input  # (time, batch, features)
        return Rows(x.flatten(0, 1), equal_steps(x.shape[0], x.shape[1]), True, batch_first)

    def output(self, rows: Tensor) -> Any:
        """In the form that the input had."""
        if self.packed is not None:
            return PackedSequence(rows, *self.packed[1:])
        if not self.is_batched:
            return rows
        output = rows.reshape(self.steps.count, self.steps.batch, *rows.shape[1:])
        return output.transpose(0, 1) if self.batch_first else output

    @property
    def keeps_states(self) -> bool:
        """Whether `state_in` and `state_out` change nothing."""
        return self.is_batched and self.steps.order is None

    def state_in(self, state: Tensor, axis: int) -> Tensor:
        """Packed rows are sorted by length, but the caller's states keep the caller's order."""
        if self.packed is not None and self.packed.sorted_indices is not None:
            return state.index_select(axis, self.packed.sorted_indices)
        return state if self.is_batched else state.unsqueeze(axis)

    def state_out(self, state: Tensor, axis: int) -> Tensor:
        if self.steps.order is not None:
            return state.index_select(axis, self.steps.order)
        return state if self.is_batched else state.squeeze(axis)


def through_layers(
    run: Callable[[int, Tensor], tuple[Any, Final]],
    rows: Rows,
    layers: int,
    bidirectional: bool,
    dropout: float,
    engine: str,
) -> tuple[Any, list[Final]]:
    """The top layer's output rows, and the final state of each layer and direction.

    `run(place, x)` takes one of them forwards through the rows x. Its places are in torch.nn's
    order: layer 0, then its other direction if there is one, then layer 1.
    """
    x, reverse = rows.x, rows.steps.reverse
    finals: list[Final] = []
    for layer in range(layers):
        if layer > 0 and dropout:
            x = DROPOUT(engine, x, dropout)
        output, final = run(len(finals), x)
        finals.append(final)
        if bidirectional:
            backwards, final = run(len(finals), reverse(x))
            finals.append(final)
            output = torch.cat([output, reverse(backwards)], dim=1)
        x = output
    return x, finals


def outside_compiled_graph(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function where `torch.compile` does not look, as torch.nn's recurrent layers run.

    Its machinery takes a second to import, and can be at work only if it has been imported.
    """
    if "torch._dynamo" not in sys.modules:
        return function(*arguments)
    if not _uncompiled:
        _uncompiled.append(torch.compiler.disable(lambda function, arguments: function(*arguments)))
    return _uncompiled[0](function, arguments)


def refuse_tracing(layer: nn.Module, x: Tensor) -> None:
    """A tracer would note this call's sizes as constants, and answer wrongly for others."""
    if torch.jit.is_tracing() or torch.SymInt in map(type, x.shape):
        raise RuntimeError(
            f"{type(layer).__name__} cannot be traced or exported for inputs of other sizes: "
            "use handgrad.models.revert(model) first, which gives torch.nn's layers"
        )
