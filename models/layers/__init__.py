"""Feed-forward layers and losses, each with its forward equations and their derivatives."""

from handgrad.models.layers.activations import ACTIVATIONS, ELU, LeakyReLU, ReLU, Sigmoid, Tanh
from handgrad.models.layers.batch_norm import BatchNorm
from handgrad.models.layers.convolution import Conv2d
from handgrad.models.layers.dropout import Dropout
from handgrad.models.layers.embedding import Embedding
from handgrad.models.layers.linear import Linear
from handgrad.models.layers.losses import CrossEntropyLoss, MSELoss
from handgrad.models.layers.pooling import POOLINGS, AvgPool2d, MaxPool2d

__all__ = [
    "ACTIVATIONS",
    "ELU",
    "POOLINGS",
    "AvgPool2d",
    "BatchNorm",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "LeakyReLU",
    "Linear",
    "MSELoss",
    "MaxPool2d",
    "ReLU",
    "Sigmoid",
    "Tanh",
]
