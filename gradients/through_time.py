"""How far back in time a recurrent layer's gradient reaches.

A loss at every step tops the gradient up at every step, which hides any decay. So the layer runs
again on some of the batch, without dropout, and gets only the gradient of each sequence's last step
that had any. Steps after that one, such as padding, never count.
"""

from collections.abc import Iterator
from math import sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from handgrad.gradients.excerpts import Excerpt
from handgrad.gradients.history import ThroughTime
from handgrad.gradients.layers import dead_share, saturated_share
from handgrad.models import trace
from handgrad.models.recurrent.tracing import Trace

KEPT = 0.01  # the share of its size that the gradient keeps within the horizon
MOST_DISTANCES = 200


def measure(excerpt: Excerpt, scale: float) -> Iterator[tuple[ThroughTime, dict[str, Tensor]]]:
    """For each layer and direction: its record, and its gates' values. `scale` is the loss's."""
    layer, tensors = excerpt.layer, excerpt.tensors
    x, lengths = tensors["x"], tensors["lengths"][0, :, 0].cpu()
    states = tuple(tensor for key, tensor in tensors.items() if key.startswith("state"))
    packed = pack_padded_sequence(x.requires_grad_(), lengths, enforce_sorted=False)
    with trace(layer) as traces:
        output, final = layer.forward(packed, states or None)
    results = [pad_packed_sequence(output, total_length=len(x))[0]]
    results += final if isinstance(final, tuple) else [final]
    arrived = [
        tensors[f"gradient{place}"] / scale
        if f"gradient{place}" in tensors
        else torch.zeros_like(result)
        for place, result in enumerate(results)
    ]

    directions = 1 + layer.bidirectional
    for direction in range(directions):
        late, anchors = _late_part(arrived, lengths.to(x.device), direction, directions)
        if not any(gradient.any() for gradient in late):
            continue
        torch.autograd.grad(results, x, late, retain_graph=True)
        # Row k of `steps` is each sequence's time step k before its anchor, in this direction.
        back = torch.arange(len(x), device=x.device)[:, None]
        steps = anchors + back if direction else anchors - back
        real = (steps >= 0) & (steps < lengths.to(x.device)) & (anchors >= 0)
        for key in list(traces)[direction::directions]:
            yield _record(f"{excerpt.name}.{key}", layer, traces[key], x.detach(), steps, real)


def _late_part(
    arrived: list[Tensor], lengths: Tensor, direction: int, directions: int
) -> tuple[list[Tensor], Tensor]:
    """One direction's gradients at each sequence's anchor alone, and the anchors (−1 for none)."""
    late = [torch.zeros_like(gradient) for gradient in arrived]
    for to, gradient in zip(late[1:], arrived[1:], strict=True):
        to[direction::directions] = gradient[direction::directions]
    d_output, to = (t.chunk(directions, dim=2)[direction] for t in (arrived[0], late[0]))
    reached, sequences = d_output.ne(0).any(2), torch.arange(len(lengths), device=lengths.device)
    ends = torch.zeros_like(lengths) if direction else lengths - 1
    reached[ends, sequences] |= torch.cat(late[1:], dim=2).ne(0).any(2).any(0)
    first, last = reached.int().argmax(0), len(reached) - 1 - reached.flip(0).int().argmax(0)
    anchors = first if direction else last
    to[anchors, sequences] = d_output[anchors, sequences]
    return late, torch.where(reached.any(0), anchors, -1)


def _record(
    name: str, layer: Any, traced: Trace, x: Tensor, steps: Tensor, real: Tensor
) -> tuple[ThroughTime, dict[str, Tensor]]:
    real = real[: int(real.any(1).sum())]
    index = steps[: len(real)].clamp(0, len(x) - 1), torch.arange(real.shape[1], device=x.device)
    grads = {state: gradient[index].double() for state, gradient in traced.grads.items()}
    # For each distance, the root mean square over the sequences that reach so far back.
    norms = {
        s: (g.square().sum(2).where(real, 0).sum(1) / real.sum(1)).sqrt().cpu().numpy()
        for s, g in grads.items()
    }
    size = np.hypot.reduce(list(norms.values()))
    with np.errstate(all="ignore"):
        faded, growth = np.flatnonzero(size < KEPT * size[0]), float(size.max() / size[0])
    horizon = int(faded[0]) - 1 if faded.size else len(size) - 1

    values = {key: value[index][real] for key, value in traced.values.items()}
    gated = len(layer.equations.gates) > 1
    gates = {key: value for key, value in values.items() if key in layer.equations.gates}
    bounded = {key: value for key, value in gates.items() if value.abs().max() <= 1}
    relu = getattr(layer, "nonlinearity", "") == "relu"
    saturated = (
        {}
        if relu
        else {k: saturated_share(v, is_sigmoid=bool(v.min() >= 0)) for k, v in bounded.items()}
    )
    far = (x[index] * real[:, :, None])[horizon + 1 :]
    shown = np.unique(np.linspace(0, len(size) - 1, MOST_DISTANCES).round().astype(int))
    record = ThroughTime(
        name, gated, shown.tolist(), {state: norm[shown].tolist() for state, norm in norms.items()},
        horizon, growth, _dependence(far.transpose(0, 1).flatten(1), grads["h"][0]),
        saturated, dead_share(values["h"]) if relu else None,
    )  # fmt: skip
    return record, gates


def _dependence(inputs: Tensor, errors: Tensor) -> float | None:
    """Whether sequences with alike inputs have alike errors, in deviations from chance.

    It is about 0 when the task needs nothing from those inputs, however fast the gradient fades.
    """
    if len(inputs) < 8 or inputs.shape[1] == 0:
        return None
    inputs, errors = (
        nn.functional.normalize(t - t.mean(0), eps=1e-300) for t in (inputs.double(), errors)
    )
    pairs = tuple(torch.tril_indices(len(inputs), len(inputs), -1, device=inputs.device))
    likeness = torch.stack([(t @ t.T)[pairs] for t in (inputs, errors)])
    return likeness.corrcoef()[0, 1].nan_to_num().item() * sqrt(likeness.shape[1])
