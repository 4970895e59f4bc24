"""The torch.nn network that each textbook page equals, and how the page's weights map onto it.

A page names its weights as the mathematics does, so the mapping has to be declared. It serves
`handgrad compare` and `handgrad export`.
"""

from typing import Any

import torch
from torch import Tensor, nn


def torch_network(page: Any, batch_first: bool = False) -> nn.Module:
    """The network in torch.nn's layers, with the page's sizes and with fresh weights.

    A page is known by the names of its weights, so that a student's copy of one works too.
    """
    if hasattr(page, "W_f"):
        hidden_size, columns = page.W_f.shape
        return nn.LSTM(columns - hidden_size, hidden_size, batch_first=batch_first)
    if hasattr(page, "W_H"):
        hidden_size, input_size = page.W_I.shape
        return nn.RNN(input_size, hidden_size, batch_first=batch_first)
    if page.W[0].dim() == 4:
        return _lenet(colours=page.W[0].shape[1], classes=len(page.W[-1]))
    layers: list[nn.Module] = []
    for W in page.W:
        layers += [nn.Linear(W.shape[1], W.shape[0]), nn.Sigmoid()]
    return nn.Sequential(*layers[:-1])  # no sigmoid follows the last layer


def _lenet(colours: int, classes: int) -> nn.Module:
    stage_1 = nn.Conv2d(colours, 6, 5), nn.ReLU(), nn.MaxPool2d(2)
    stage_2 = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    dense = nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)
    return nn.Sequential(*stage_1, *stage_2, nn.Flatten(), *dense)


def torch_weights(page: Any, network: nn.Module) -> dict[str, Tensor]:
    """The page's weights, under the names and in the shapes that `network` gives them."""
    if isinstance(network, nn.LSTM):  # it stacks the gates as i, f, g, o, and keeps h and x apart
        W = torch.cat([page.W_i, page.W_f, page.W_g, page.W_o])
        b = torch.cat([page.b_i, page.b_f, page.b_g, page.b_o])
        return _recurrent_weights(W[:, : network.hidden_size], W[:, network.hidden_size :], b)
    if isinstance(network, nn.RNN):
        return _recurrent_weights(page.W_H, page.W_I, page.b)
    weighted = [(n, m) for n, m in network.named_children() if isinstance(m, nn.Linear | nn.Conv2d)]
    weights = {}
    for (name, layer), W, b in zip(weighted, page.W, page.b, strict=True):
        weights[f"{name}.weight"] = W.reshape(layer.weight.shape)
        weights[f"{name}.bias"] = b
    return weights


def _recurrent_weights(W_hh: Tensor, W_ih: Tensor, b: Tensor) -> dict[str, Tensor]:
    """torch.nn adds two bias vectors where a page has one, so the second is zero."""
    return {
        "weight_ih_l0": W_ih,
        "weight_hh_l0": W_hh,
        "bias_ih_l0": b,
        "bias_hh_l0": torch.zeros_like(b),
    }
