"""Helpers that several test files share."""

import gzip
import struct
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.utils.rnn import PackedSequence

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
    return sum((w.to(y) * y).sum() for w, y in zip(weights, outputs, strict=True))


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
