"""Helpers that several test files share."""

import gzip
import inspect
import struct
import textwrap
from pathlib import Path
from unittest import mock

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import leaky_relu, silu
from torch.nn.utils.rnn import PackedSequence

from handgrad.compiler import cpu
from handgrad.models import Equations, RecurrentLayer

ROOT = Path(__file__).parent.parent
HAND_DERIVED = ["manual", "compiled"]
NAMED = ["autograd", *HAND_DERIVED]
ENGINES = [*NAMED, "auto"]


def tensors(result):
    """Every tensor in a recurrent layer's nested arguments or results."""
    if isinstance(result, PackedSequence):
        return [result.data]
    if isinstance(result, tuple | list):
        return [tensor for part in result for tensor in tensors(part)]
    return [] if result is None else [result]


def weighted_sum(outputs):
    """A loss that depends on each element differently."""
    weights = [
        torch.arange(y.numel()).add(place).sin().view(y.shape) for place, y in enumerate(outputs)
    ]
    return sum((w.to(y) * y).sum() for w, y in zip(weights, outputs, strict=True)).real


def outputs_and_gradients(module, *arguments):
    torch.manual_seed(1)
    outputs = tensors(module(*arguments))
    variables = [t for t in (*tensors(arguments), *module.parameters()) if t.requires_grad]
    return [*outputs, *torch.autograd.grad(weighted_sum(outputs), variables, retain_graph=True)]


def assert_same(ours, theirs, *arguments, atol=1e-10, rtol=0):
    found, expected = (outputs_and_gradients(module, *arguments) for module in (ours, theirs))
    torch.testing.assert_close(found, expected, atol=atol, rtol=rtol)


def twins(kind, *arguments, engine, dtype=torch.float64, **options):
    """Our layer and torch.nn's, with the same weights."""
    theirs = kind.twin(*arguments, **options, dtype=dtype)
    ours = kind(*arguments, **options, dtype=dtype, engine=engine)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    return ours, theirs


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def events(folder):
    """A run's TensorBoard data, unsampled."""
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "histograms": 0}).Reload()


def scalars(folder, tag):
    return {event.step: event.value for event in events(folder).Scalars(tag)}


def idx_files(train=60, test=20):
    """A small data set in MNIST's format, compressed: the label is the bright row's number."""
    files = {}
    for prefix, count in (("train", train), ("t10k", test)):
        labels = torch.arange(count) % 10
        images = torch.randint(50, (count, 28, 28))
        images[torch.arange(count), 2 * labels] = 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{array.dim() + 1}I", 0x800 + array.dim(), *array.shape)
            files[f"{prefix}-{name}-ubyte.gz"] = gzip.compress(
                header + array.byte().numpy().tobytes()
            )
    return files


def relative_errors(found, right):
    """Each tensor's largest error, over its largest right value."""
    pairs = zip(found, right, strict=True)
    errors = [
        (a.cpu().double() - b).abs().max() / b.abs().max().clamp(min=1e-300) for a, b in pairs
    ]
    return [error.nan_to_num(nan=torch.inf).item() for error in errors]


def _every_step(a_u, a_v, ax_w, ah_w, h_prev, s_prev, p):
    u = torch.exp(-(a_u**2))
    v = a_v.clamp(-0.3, 0.4)
    w = silu(ax_w) + leaky_relu(ah_w, 0.1) + torch.log(1 + ah_w.abs())
    s = torch.maximum(s_prev / 2, w) + (2 + p.square()).sqrt() * v
    return u, s, u * h_prev / 2 + s.tanh() + torch.minimum(v, torch.zeros_like(v))


def _every_step_backward(dh, ds, u, s, a_u, a_v, ax_w, ah_w, h_prev, s_prev, p):
    ds = ds + dh * (1 - s.tanh() ** 2)
    w = silu(ax_w) + leaky_relu(ah_w, 0.1) + torch.log(1 + ah_w.abs())
    kept, inside, sigma = s_prev / 2 >= w, (a_v > -0.3) & ~(a_v >= 0.4), ax_w.sigmoid()
    dw = ds * ~kept
    da_v = inside * (ds * (2 + p**2) ** 0.5 + dh * ((a_v < 0) | (a_v != a_v)))
    dax_w = dw * sigma * (torch.ones_like(u) + ax_w * (1 - sigma))
    dah_w = torch.where(ah_w > 0, dw, 0.1 * dw) + dw * ah_w.sign() / (1 + abs(ah_w))
    dp = ds * a_v.clamp(min=-0.3, max=0.4) * p * (2 + p * p) ** -0.5
    return -dh * h_prev * u * a_u, da_v, dax_w, dah_w, dh * u / 2, ds * kept / 2, dp


class EveryOperation(RecurrentLayer):
    """A meaningless cell that uses the whole contract, and every operation that can be compiled."""

    equations = Equations(
        _every_step,
        _every_step_backward,
        gates=("u", "w", "v"),
        separate=("w",),
        states=("h", "s"),
        returns=("u", "s", "h"),
        parameters=("p",),
    )


def edit(monkeypatch, function, old, new):
    """Change a function's source in place, as a notebook that reloads its modules does."""
    source, names = textwrap.dedent(inspect.getsource(function)), {}
    assert old in source
    exec(source.replace(old, new), function.__globals__, names)
    monkeypatch.setattr(function, "__code__", names[function.__name__].__code__)


def schedule_of(layer):
    """What the compiler makes of a layer with 3 inputs."""
    with mock.patch.object(cpu, "forward", wraps=cpu.forward) as forward:
        layer(torch.randn(2, 2, 3))
    return forward.call_args.args[0].schedule
