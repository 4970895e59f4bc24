"""How far back in time a recurrent layer's gradient reaches.

If there is a loss at every step, each step adds new gradient, which hides any decay. So the layer
runs again on some of the batch, without dropout, and each sequence gets the gradient of one step
only. That step is the sequence's *anchor*: the last step that had any gradient. Steps after the
anchor, such as padding, never count.
"""

from collections.abc import Iterator
from math import sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from handgrad.devices.precision import in_float64
from handgrad.gradients.capture import states_of
from handgrad.gradients.excerpts import Excerpt
from handgrad.gradients.history import ThroughTime
from handgrad.gradients.layers import dead_share, saturated_share
from handgrad.models import trace
from handgrad.models.recurrent.tracing import Trace

# The memory horizon is how many steps back the gradient keeps this share of its size.
KEPT = 0.01
# A record keeps the gradient's norm at no more than this many evenly spaced distances.
MOST_DISTANCES = 200
# With fewer sequences than this, chance could explain any likeness of inputs and errors.
LEAST_SEQUENCES = 8

GateValues = dict[str, Tensor]


def measure(excerpt: Excerpt, loss_scale: float) -> Iterator[tuple[ThroughTime, GateValues]]:
    """For each stacked layer and each direction: its record, and the values of its gates."""
    layer, tensors = excerpt.layer, excerpt.tensors
    x = tensors["x"].requires_grad_()
    lengths = tensors["lengths"][0, :, 0]
    hx = None
    if "state0" in tensors:
        hx = tuple(tensor for key, tensor in tensors.items() if key.startswith("state"))
    packed = pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
    with trace(layer) as traces:
        packed_output, final = layer.forward(packed, hx)
    output, _ = pad_packed_sequence(packed_output, total_length=len(x))
    results = [output, *states_of(final)]

    # These are the gradients that reached the results in the real backward pass.
    arrived = []
    for place, result in enumerate(results):
        gradient = tensors.get(f"gradient{place}")
        arrived.append(torch.zeros_like(result) if gradient is None else gradient / loss_scale)

    lengths = lengths.to(x.device)
    directions = 2 if layer.bidirectional else 1
    for direction in range(directions):
        anchored, anchors = _at_anchors(arrived, lengths, direction, directions)
        if not any(gradient.any() for gradient in anchored):
            continue
        # This backward pass fills the traces with each step's gradients.
        torch.autograd.grad(results, x, anchored, retain_graph=True)
        # Row k of `steps` is the time step that each sequence read k steps before its anchor.
        back = torch.arange(len(x), device=x.device)[:, None]
        steps = anchors + back if direction == 1 else anchors - back
        exists = (steps >= 0) & (steps < lengths) & (anchors >= 0)
        for key in list(traces)[direction::directions]:
            yield _record(f"{excerpt.name}.{key}", layer, traces[key], x.detach(), steps, exists)


def _at_anchors(
    arrived: list[Tensor], lengths: Tensor, direction: int, directions: int
) -> tuple[list[Tensor], Tensor]:
    """The gradients with zeros everywhere but at one direction's anchors, and those anchors.

    `arrived` has the output's gradient and then the final states'. Direction 1 reads backwards,
    so its last step is time step 0. A sequence that got no gradient has the anchor −1.
    """
    d_output, *d_states = arrived
    kept_output, *kept_states = [torch.zeros_like(gradient) for gradient in arrived]
    for kept, d_state in zip(kept_states, d_states, strict=True):
        kept[direction::directions] = d_state[direction::directions]

    # Find the steps that got a gradient. A final state's counts for the last step that was read.
    d_own_output = d_output.chunk(directions, dim=2)[direction]  # (time, sequences, units)
    reached = d_own_output.ne(0).any(2)  # (time, sequences)
    sequences = torch.arange(len(lengths), device=lengths.device)
    ends = torch.zeros_like(lengths) if direction == 1 else lengths - 1
    reached[ends, sequences] |= torch.cat(kept_states, dim=2).ne(0).any(2).any(0)

    # argmax gives the first place that is true.
    if direction == 1:
        anchors = reached.int().argmax(0)
    else:
        anchors = len(reached) - 1 - reached.flip(0).int().argmax(0)
    kept_own_output = kept_output.chunk(directions, dim=2)[direction]
    kept_own_output[anchors, sequences] = d_own_output[anchors, sequences]
    return [kept_output, *kept_states], torch.where(reached.any(0), anchors, -1)


def _record(
    name: str, layer: Any, traced: Trace, x: Tensor, steps: Tensor, exists: Tensor
) -> tuple[ThroughTime, GateValues]:
    """`steps` and `exists` are shaped (distance, sequences), and `exists` marks the real steps."""
    distances = int(exists.any(1).sum())
    exists = exists[:distances]
    # Indexing a tensor with this orders its time steps by their distance from the anchor.
    sequences = torch.arange(exists.shape[1], device=x.device)
    by_distance = steps[:distances].clamp(0, len(x) - 1), sequences

    gradients = {state: in_float64(grad[by_distance]) for state, grad in traced.grads.items()}
    norms = {state: _norm_by_distance(gradient, exists) for state, gradient in gradients.items()}
    horizon, growth = _horizon_and_growth(np.hypot.reduce(list(norms.values())))
    far_inputs = (x[by_distance] * exists[:, :, None])[horizon + 1 :]

    values = {key: value[by_distance][exists] for key, value in traced.values.items()}
    gates = {key: value for key, value in values.items() if key in layer.equations.gates}
    relu = getattr(layer, "nonlinearity", "") == "relu"

    back = np.unique(np.linspace(0, distances - 1, MOST_DISTANCES).round().astype(int))
    record = ThroughTime(
        name,
        gated=len(layer.equations.gates) > 1,
        back=back.tolist(),
        norms={state: norm[back].tolist() for state, norm in norms.items()},
        horizon=horizon,
        growth=growth,
        unused=_dependence(far_inputs.transpose(0, 1).flatten(1), gradients["h"][0]),
        saturated={} if relu else _saturated_shares(gates),
        dead=dead_share(values["h"]) if relu else None,
    )
    return record, gates


def _norm_by_distance(gradient: Tensor, exists: Tensor) -> np.ndarray:
    """The root mean square of the gradient's norm, over the sequences that reach so far back."""
    exists = exists.to(gradient.device)
    squared_norms = gradient.square().sum(2).where(exists, 0)
    return (squared_norms.sum(1) / exists.sum(1)).sqrt().cpu().numpy()


def _horizon_and_growth(size: np.ndarray) -> tuple[int, float]:
    """`size` is the norm of all the states' gradients together, at each distance."""
    with np.errstate(all="ignore"):
        faded = np.flatnonzero(size < KEPT * size[0])
        growth = float(size.max() / size[0])
    first_faded = int(faded[0]) if len(faded) > 0 else len(size)
    return first_faded - 1, growth


def _saturated_shares(gates: GateValues) -> dict[str, float]:
    """A gate counts as a sigmoid if its values lie in [0, 1], and as a tanh if in [−1, 1]."""
    shares = {}
    for gate, values in gates.items():
        if values.abs().max() <= 1:
            shares[gate] = saturated_share(values, is_sigmoid=bool(values.min() >= 0))
    return shares


def _dependence(inputs: Tensor, errors: Tensor) -> float | None:
    """How strongly sequences with similar inputs have similar errors. Each row is a sequence.

    The unit is the standard deviation that chance alone would give. The result is about 0 when the
    task needs nothing from those inputs, however fast the gradient fades.
    """
    if len(inputs) < LEAST_SEQUENCES or inputs.shape[1] == 0:
        return None
    similarities = torch.stack([_similarities(in_float64(inputs)), _similarities(errors)])
    correlation = similarities.corrcoef()[0, 1].nan_to_num().item()
    # By chance, a correlation over n pairs has a standard deviation of 1 / √n.
    pairs = similarities.shape[1]
    return correlation * sqrt(pairs)


def _similarities(rows: Tensor) -> Tensor:
    """For each pair of rows, the cosine of the angle between them, seen from the rows' mean."""
    directions = nn.functional.normalize(rows - rows.mean(0), eps=1e-300)
    first, second = torch.tril_indices(len(rows), len(rows), -1, device=rows.device)
    return (directions @ directions.T)[first, second]
