"""The first few sequences of a recurrent layer's call, to run again."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence, pad_sequence

from handgrad.gradients.capture import RecurrentCall
from handgrad.models import RecurrentLayer, convert

MOST_SEQUENCES = 32


@dataclass
class Excerpt:
    """`tensors` has x, lengths, state0... and gradient0..., each with its sequences second."""

    name: str
    layer: Any  # a hand-written one, without dropout
    tensors: dict[str, Tensor]

    def join(self, processes: list[dict[str, Tensor]]) -> None:
        """Deal the processes' sequences back into the batch's order."""
        if len(processes) > 1 and all(part.keys() == self.tensors.keys() for part in processes):
            for key, own in self.tensors.items():
                turns = range(max(part[key].shape[1] for part in processes))
                dealt = [
                    part[key][:, n] for n in turns for part in processes if n < part[key].shape[1]
                ]
                self.tensors[key] = pad_sequence(dealt[:MOST_SEQUENCES]).to(own.device)


def excerpt_of(call: RecurrentCall) -> Excerpt | None:
    layer = copy(call.layer) if isinstance(call.layer, RecurrentLayer) else convert(call.layer)
    if not call.gradients or not isinstance(layer, RecurrentLayer):
        return None
    layer.training, dtype = False, layer.all_weights[0][0].dtype

    def cut(tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(dtype)
        return tensor[:, :MOST_SEQUENCES].clone() if tensor.dim() == 3 else tensor[:, None]

    x, lengths = _time_first(
        call, call.input.data if isinstance(call.input, PackedSequence) else call.input
    )
    tensors = {"x": cut(x), "lengths": lengths[None, :MOST_SEQUENCES, None]}
    states = () if call.hx is None else call.hx if isinstance(call.hx, tuple | list) else [call.hx]
    tensors |= {f"state{place}": cut(state) for place, state in enumerate(states)}
    for place, gradient in call.gradients.items():
        tensors[f"gradient{place}"] = cut(gradient if place else _time_first(call, gradient)[0])
    return Excerpt(call.name, layer, tensors)


def _time_first(call: RecurrentCall, data: Tensor) -> tuple[Tensor, Tensor]:
    """The call's input, or its output's gradient, as (time, [batch,] size), and the lengths."""
    if isinstance(call.input, PackedSequence):
        return pad_packed_sequence(call.input._replace(data=data.detach()))
    data = data.transpose(0, 1) if call.layer.batch_first and data.dim() == 3 else data
    return data, torch.full([data.shape[1] if data.dim() == 3 else 1], len(data))
