"""Padded sequences to packed ones and back, without waiting for a GPU.

Given sequences in any order, torch's two functions each copy that order between the host and the
GPU, and wait for the copy. Given sorted sequences they do not, so the sorting is done here.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from handgrad.devices.transfer import send


def pack(x: Tensor, lengths: Tensor) -> PackedSequence:
    """x is (batch, time, features). The lengths decide shapes, so they belong on the CPU."""
    lengths, order = lengths.cpu().long().sort(descending=True)
    order = send(order, x.device)
    packed = pack_padded_sequence(x.index_select(0, order), lengths, batch_first=True)
    return PackedSequence(packed.data, packed.batch_sizes, order)


def pad(packed: PackedSequence, time: int) -> Tensor:
    """The way back from `pack`, with zeros after each sequence's end."""
    assert packed.unsorted_indices is not None
    longest_first = PackedSequence(packed.data, packed.batch_sizes)
    padded, _ = pad_packed_sequence(longest_first, batch_first=True, total_length=time)
    return padded.index_select(0, packed.unsorted_indices)


def last_outputs(padded: Tensor, lengths: Tensor | None, directions: int) -> Tensor:
    """From (batch, time, features), each direction's output once it has read the whole sequence.

    The forward direction ends at each sequence's own last step, and the backward one at step 0.
    """
    forwards, *backwards = padded.chunk(directions, dim=2)
    if lengths is None:
        last = forwards[:, -1]
    else:
        last_step = (lengths - 1)[:, None, None].expand(-1, 1, forwards.shape[2])
        last = forwards.gather(1, last_step)[:, 0]
    return torch.cat([last, *(outputs[:, 0] for outputs in backwards)], dim=1)
