"""Published cells as ordinary nn.Modules. `Recurrent(cell)` takes any of them through time.

Each file imports only torch, so it can be copied and changed.
"""

from torch import nn

from handgrad.models.cells.indrnn import IndRNNCell
from handgrad.models.cells.layer_norm_lstm import LayerNormLSTMCell
from handgrad.models.cells.lem import LEMCell
from handgrad.models.cells.min_gru import MinGRUCell
from handgrad.models.cells.slstm import SLSTMCell
from handgrad.models.cells.textbook_gru import TextbookGRUCell

CELLS: dict[str, type[nn.Module]] = {
    "layer_norm_lstm": LayerNormLSTMCell,
    "textbook_gru": TextbookGRUCell,
    "indrnn": IndRNNCell,
    "min_gru": MinGRUCell,
    "slstm": SLSTMCell,
    "lem": LEMCell,
}

__all__ = [
    "CELLS",
    "IndRNNCell",
    "LEMCell",
    "LayerNormLSTMCell",
    "MinGRUCell",
    "SLSTMCell",
    "TextbookGRUCell",
]
