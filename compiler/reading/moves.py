"""torch's functions that only move numbers about. They are applied to the labels as they are."""

from typing import Any

import torch
from torch import Tensor

from handgrad.compiler.graph import Obstacle
from handgrad.compiler.reading.elements import Elements
from handgrad.compiler.reading.sources import Number, Weight

_MOVES = """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as permute t T
    mT transpose swapaxes movedim getitem narrow select index_select gather chunk unsafe_chunk split
    split_with_sizes tensor_split unbind cat hstack stack flip roll repeat tile repeat_interleave
    broadcast_to contiguous clone diagonal
"""
MOVES = frozenset(_MOVES.split())
SHAPED_AS = ("view_as", "reshape_as", "expand_as")  # their second tensor gives only its shape


def move(e: Elements, function: Any, name: str, data: Any, *others: Any, **options: Any) -> Any:
    if any(isinstance(x, torch.dtype) for x in others):
        raise Obstacle("reads a tensor's bits as another dtype")
    arguments = [e.labels(others[0])] if name in SHAPED_AS else [_index(e, x) for x in others]
    options = {key: _index(e, x) for key, x in options.items()}
    if isinstance(data, list | tuple):
        return function([e.labels(x) for x in data], *arguments, **options)
    # Labels may be laid out otherwise than the numbers, where only `reshape` is sure to work.
    function = {"view": Tensor.reshape, "view_as": Tensor.reshape_as}.get(name, function)
    return function(data, *arguments, **options)


def set_item(e: Elements, x: Tensor | Weight, index: Any, new: Any) -> Tensor:
    labels = e.labels(x).clone()
    labels[_index(e, index)] = e.labels(new)
    return labels


def pad(e: Elements, x: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    if mode != "constant":
        raise Obstacle("pads with other than a constant")
    return torch.nn.functional.pad(x, pad, value=int(e.labels(value or 0.0)))


def _index(e: Elements, x: Any) -> Any:
    if isinstance(x, Tensor):
        raise Obstacle("chooses elements by the numbers in a tensor")
    if isinstance(x, Weight):
        return e.sources.pinned_index(x)
    if isinstance(x, Number):
        raise Obstacle("uses a fraction as an index")
    if isinstance(x, slice):
        return slice(*(_index(e, end) for end in (x.start, x.stop, x.step)))
    return type(x)(_index(e, item) for item in x) if type(x) in (list, tuple) else x
