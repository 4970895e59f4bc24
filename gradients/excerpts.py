"""The first few sequences of a recurrent layer's call, kept so that the layer can run again."""

from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence, pad_sequence

from handgrad.gradients.capture import RecurrentCall, states_of
from handgrad.models import RecurrentLayer, convert

MOST_SEQUENCES = 32


@dataclass
class Excerpt:
    """A hand-written layer with its dropout off, and the tensors to run it on.

    Every tensor has one sequence at each index of its second dimension. Their keys are:

        x                       the input, with time first
        lengths                 each sequence's length, shaped (1, sequences, 1)
        state0, state1          the starting states, if any were given
        gradient0               the output's gradient, if it got one
        gradient1, gradient2    the final states' gradients, if they got any
    """

    name: str
    layer: Any
    tensors: dict[str, Tensor]

    def join(self, processes: list[dict[str, Tensor]]) -> None:
        """Replace the tensors with those of all the processes, in the order of the whole batch."""
        if len(processes) == 1:
            return
        if any(tensors.keys() != self.tensors.keys() for tensors in processes):
            return
        for key, own in self.tensors.items():
            sequences = _interleaved([tensors[key] for tensors in processes])
            self.tensors[key] = pad_sequence(sequences[:MOST_SEQUENCES]).to(own.device)


def _interleaved(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor's first sequence, then each one's second, and so on, as a batch is dealt out."""
    sequences = []
    for turn in range(max(tensor.shape[1] for tensor in tensors)):
        for tensor in tensors:
            if turn < tensor.shape[1]:
                sequences.append(tensor[:, turn])
    return sequences


def excerpt_of(call: RecurrentCall) -> Excerpt | None:
    """The result is None if the call got no gradient, or the layer has no hand-written equal."""
    layer = copy(call.layer) if isinstance(call.layer, RecurrentLayer) else convert(call.layer)
    if not call.gradients or not isinstance(layer, RecurrentLayer):
        return None
    layer.training = False
    dtype = layer.all_weights[0][0].dtype

    def first_sequences(tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(dtype)
        if tensor.dim() == 3:
            return tensor[:, :MOST_SEQUENCES].clone()
        # The call had one sequence and no batch dimension.
        return tensor[:, None]

    data = call.input.data if isinstance(call.input, PackedSequence) else call.input
    x, lengths = _time_first(call, data)
    tensors = {"x": first_sequences(x), "lengths": lengths[None, :MOST_SEQUENCES, None]}
    for place, state in enumerate(states_of(call.hx)):
        tensors[f"state{place}"] = first_sequences(state)
    for place, gradient in call.gradients.items():
        if place == 0:
            gradient, _ = _time_first(call, gradient)
        tensors[f"gradient{place}"] = first_sequences(gradient)
    return Excerpt(call.name, layer, tensors)


def _time_first(call: RecurrentCall, data: Tensor) -> tuple[Tensor, Tensor]:
    """The call's input, or its output's gradient, with time first; and the sequences' lengths."""
    if isinstance(call.input, PackedSequence):
        return pad_packed_sequence(call.input._replace(data=data.detach()))
    if data.dim() != 3:
        return data, torch.tensor([len(data)])
    if call.layer.batch_first:
        data = data.transpose(0, 1)
    steps, sequences, _ = data.shape
    return data, torch.full([sequences], steps)
