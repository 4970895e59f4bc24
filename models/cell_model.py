"""`model=cell`: the sequence model on any plain cell, a published one or the user's own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from handgrad.devices.transfer import send
from handgrad.errors import UserError, require_positive, unknown
from handgrad.models.around_cells import cells_restored
from handgrad.models.cells import CELLS
from handgrad.models.data_shape import DataShape
from handgrad.models.importing import import_class
from handgrad.models.learned_start import LearnedStart
from handgrad.models.packing import last_outputs, pad
from handgrad.models.reading import reader_for
from handgrad.models.recurrent.plain import Recurrent
from handgrad.models.registry import MODELS
from handgrad.models.sequence import SequenceModel, learns_initial_state, require_no_look_ahead

# The names that `model.cell` takes. The LSTM is there to compare the others with.
BUILT_IN: dict[str, type[nn.Module]] = {"lstm": nn.LSTMCell, **CELLS}
# Cells are tried out on this many examples. Two could be mistaken for a pair of states.
TRIAL_BATCH = 3


class CellModel(SequenceModel):
    """A plain cell's state may be anything, so the answer is read from its output."""

    cell_outputs: int  # how many numbers its cells give for one example, over all steps

    def last_h(self, h: Any, state: Any, lengths: Tensor | None) -> Tensor:
        if lengths is None:
            return last_outputs(h, None, self.directions)
        padded = pad(h, time=len(h.batch_sizes))
        return last_outputs(padded, send(lengths, padded.device).long(), self.directions)


@MODELS.register("cell")
def build(
    data_shape: DataShape,
    *,
    cell: str | type[nn.Module],
    arguments: Mapping[str, Any] | None = None,
    returns: str | None = None,
    hidden_size: int = 64,
    num_layers: int = 1,
    bidirectional: bool = False,
    read: str = "rows",
    embedding_size: int = 32,
    initial_state: str = "zero",
    dropout: float = 0.0,
    engine: str = "auto",
) -> CellModel:
    """Each layer and direction gets its own `cell(input_size, hidden_size, **arguments)`."""
    require_positive(hidden_size=hidden_size, num_layers=num_layers)
    require_no_look_ahead(bidirectional, data_shape)
    kind = _built_in(cell) if isinstance(cell, str) else cell
    learn = learns_initial_state(initial_state)
    plain_engine = "auto" if engine == "compiled" else engine
    reader, time, features = reader_for(data_shape, read, embedding_size, plain_engine)

    cells, widths = [], []
    directions = 2 if bidirectional else 1
    for _ in range(num_layers):
        for _ in range(directions):
            new = construct(kind, features, hidden_size, arguments or {})
            width = hidden_size
            if not _is_sketch():
                x = torch.linspace(-1, 1, TRIAL_BATCH * features).view(TRIAL_BATCH, features)
                width = _output_width(new, x, returns)
                new = LearnedStart(new, x, returns) if learn else new
            cells.append(new)
            widths.append(width)
        features = sum(widths[-directions:])

    layer = Recurrent(
        cells, True, engine, bidirectional=bidirectional, dropout=dropout, returns=returns
    )
    size, every_step = data_shape.output_size, data_shape.every_step
    model = CellModel(reader, layer, size, every_step, dropout, plain_engine, h_size=widths[-1])
    model.cell_outputs = time * sum(widths)
    return model


def _built_in(name: str) -> type[nn.Module]:
    if name not in BUILT_IN:
        raise UserError(f"{unknown('cell', name, BUILT_IN)} (name your own as FILE.py:CLASS)")
    return BUILT_IN[name]


def find_cell(name: str) -> type[nn.Module]:
    """A built-in name, FILE.py:CLASS or MODULE:CLASS."""
    return import_class(name) if ":" in name else _built_in(name)


def _is_sketch() -> bool:
    """A model on the "meta" device has sizes and no numbers, so its cells cannot be tried out."""
    return torch.get_default_device().type == "meta"


def construct(
    kind: type[nn.Module], input_size: int, hidden_size: int, arguments: Mapping[str, Any]
) -> nn.Module:
    words = [str(input_size), str(hidden_size), *(f"{k}={v!r}" for k, v in arguments.items())]
    try:
        return kind(input_size, hidden_size, **arguments)
    except Exception as error:
        if _is_sketch() and isinstance(error, RuntimeError):
            raise  # the cell may need real numbers to start
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UserError(
            f"cannot make {kind.__name__}({', '.join(words)}): {cause}. "
            "Its further arguments are set by model.arguments.NAME=VALUE"
        ) from error


@torch.no_grad()
def _output_width(cell: nn.Module, x: Tensor, returns: str | None) -> int:
    layer = Recurrent(cell, engine="autograd", returns=returns)
    with cells_restored(layer):
        output, _ = layer(x[None])
    if not isinstance(output, Tensor) or output.dim() != 3:
        found = tuple(output.shape[1:]) if isinstance(output, Tensor) else type(output).__name__
        raise UserError(
            f"model=cell needs an output of shape (batch, features), and {type(cell).__name__} "
            f"gives {found} for an input of shape {tuple(x.shape)}"
        )
    return output.shape[2]
