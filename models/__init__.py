"""Plain nn.Modules, written out by hand. Nothing here needs Lightning or Hydra."""

from handgrad.models.lenet import LeNet
from handgrad.models.mlp import MLP
from handgrad.models.receptive import receptive_field
from handgrad.models.recurrent.cell import RecurrentCell
from handgrad.models.recurrent.conversion import convert, revert
from handgrad.models.recurrent.equations import Equations
from handgrad.models.recurrent.gru import GRU, GRUCell
from handgrad.models.recurrent.initialisation import chrono_, forget_bias_, orthogonal_
from handgrad.models.recurrent.layer import RecurrentLayer
from handgrad.models.recurrent.lstm import LSTM, LSTMCell
from handgrad.models.recurrent.peephole import PeepholeLSTM
from handgrad.models.recurrent.plain import Recurrent
from handgrad.models.recurrent.rnn import RNN, RNNCell
from handgrad.models.recurrent.tracing import trace

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "RNN",
    "Equations",
    "GRUCell",
    "LSTMCell",
    "LeNet",
    "PeepholeLSTM",
    "RNNCell",
    "Recurrent",
    "RecurrentCell",
    "RecurrentLayer",
    "chrono_",
    "convert",
    "forget_bias_",
    "orthogonal_",
    "receptive_field",
    "revert",
    "trace",
]
