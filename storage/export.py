"""A trained model for use without handgrad: weights for torch.nn's layers, and ONNX."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

from handgrad.errors import UserError
from handgrad.models.data_shape import DataShape
from handgrad.models.layers.operation import Layer
from handgrad.models.sequence import SequenceModel
from handgrad.models.twins import torch_twin

TOLERANCE = 1e-4  # relative to the largest output, or absolute if that is below 1


def weights_file(twin: nn.Module) -> bytes:
    content = io.BytesIO()
    torch.save({name: tensor.contiguous() for name, tensor in twin.state_dict().items()}, content)
    return content.getvalue()


def remove_outdated_onnx(folder: Path, weights: bytes) -> bool:
    """Whether an earlier export, of other weights, had left an ONNX file."""
    onnx, earlier = folder / "model.onnx", folder / "state_dict.pt"
    if not onnx.exists() or (earlier.exists() and earlier.read_bytes() == weights):
        return False
    try:
        onnx.unlink()
    except OSError as error:
        raise UserError(f"cannot replace {onnx}: {error.strerror}") from error
    return True


@torch.no_grad()
def equal_twin(model: nn.Module, data_shape: DataShape) -> nn.Module:
    """The model in torch.nn's layers, unless an edit has made it compute something else."""
    for layer in model.modules():
        if isinstance(layer, Layer) and layer.operation.written_forward.is_edited():
            edited = layer.operation.written_forward.name
            raise UserError(f"{edited}() has been edited, so this model has no export")
    try:
        twin = torch_twin(model, data_shape)
    except UserError as error:
        raise UserError(f"{error}, so this model has no export") from error
    inputs = data_shape.example(3)
    if (gap := _gap(twin(*inputs), model(*inputs))) > 100 * TOLERANCE:
        raise UserError(
            f"torch.nn's layers differ from this model's by {gap:.1e}, so it has no export"
        )
    return twin


def _gap(found: Tensor, wanted: Tensor) -> float:
    if found.shape != wanted.shape:
        return 1
    return ((found - wanted).abs().max() / wanted.abs().max().clamp(min=1)).nan_to_num(1).item()


def input_names(data_shape: DataShape) -> list[str]:
    return ["x", *["lengths"] * data_shape.padded, *["side"] * bool(data_shape.side_size)]


@torch.no_grad()
def onnx_file(twin: nn.Module, model: nn.Module, data_shape: DataShape) -> tuple[bytes, str]:
    """The file, and how it was checked. Tracing `model`'s own time loop would freeze its length.

    So `twin` is traced, and onnxruntime must then agree with `model` on inputs of other sizes.
    """
    try:
        import onnx  # noqa: F401  # torch's exporter needs it
        import onnxruntime
    except ImportError as error:
        raise UserError(
            'ONNX needs more packages: pip install ".[onnx]", or add --no-onnx'
        ) from error
    axis = 2 if len(data_shape.input_shape) == 3 else 1
    length = data_shape.input_shape[axis - 1]
    free = _takes(model, data_shape.example(2, length + 3)) and _takes(
        model, data_shape.example(2, 2 * length + 8)
    )
    free = free and (axis == 1 or any(isinstance(m, nn.RNNBase) for m in twin.modules()))
    names = input_names(data_shape)
    axes = {name: {0: "batch"} for name in [*names, "output"]}
    if free:
        axes["x"][axis] = "steps"
        axes["output"] |= {1: "steps"} if data_shape.every_step else {}
    content = io.BytesIO()
    try:
        with _silence():  # the check below settles what the exporter warns of
            # The newer, dynamo exporter unrolls recurrent layers to the example's length.
            torch.onnx.export(
                _traceable(twin, data_shape), data_shape.example(2), content, dynamo=False,  # type: ignore[arg-type]
                input_names=names, output_names=["output"], dynamic_axes=axes,
            )  # fmt: skip
        session = onnxruntime.InferenceSession(content.getvalue())
        worst, trials = 0.0, [(1, length), (5, length + 7 * free)]
        for batch, steps in trials:
            inputs = data_shape.example(batch, steps)
            feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
            (found,), wanted = session.run(None, feed), model(*inputs)
            worst = max(worst, _gap(torch.from_numpy(found), wanted))
    except Exception as error:  # the exporter and onnxruntime have many kinds, with no common base
        cause = str(error).strip().splitlines()[0][:200]
        raise UserError(f"this model has no ONNX form ({cause}): add --no-onnx") from error
    if worst > TOLERANCE:
        raise UserError(f"ONNX's answers differ from the model's by {worst:.1e}: add --no-onnx")
    sizes = " and ".join(
        f"batch {b}" + (f" of {steps} steps" if free else "") for b, steps in trials
    )
    return content.getvalue(), f"onnxruntime agrees within {worst:.0e} at {sizes}"


def _takes(model: nn.Module, inputs: Sequence[Tensor]) -> bool:
    try:
        model(*inputs)
    except (RuntimeError, ValueError):
        return False
    return True


class _FromPaddedOutput(nn.Module):
    """The exporter follows a packed sequence only to its padded output, not to its final state."""

    def __init__(self, twin: SequenceModel) -> None:
        super().__init__()
        self.steps, self.output = deepcopy(twin), twin.output
        self.steps.every_step = True
        self.steps.add_module("output", nn.Identity())

    def forward(self, x: Tensor, lengths: Tensor, side: Tensor | None = None) -> Tensor:
        onward, *back = self.steps(x, lengths, side).chunk(self.steps.directions, dim=2)
        ends = (lengths - 1)[:, None, None].expand(-1, 1, onward.shape[2])
        return self.output(torch.cat([onward.gather(1, ends)[:, 0], *(h[:, 0] for h in back)], 1))


def _traceable(twin: nn.Module, data_shape: DataShape) -> nn.Module:
    packs = isinstance(twin, SequenceModel) and data_shape.padded and not data_shape.every_step
    return _FromPaddedOutput(twin).eval() if packs else twin  # type: ignore[arg-type]


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter's C++ writes straight to the process's own streams."""
    kept = {stream: os.dup(stream) for stream in (1, 2)}
    with open(os.devnull, "wb") as nowhere, warnings.catch_warnings(action="ignore"):  # noqa: PTH123
        try:
            for stream in kept:
                os.dup2(nowhere.fileno(), stream)
            yield
        finally:
            for stream, copy in kept.items():
                os.dup2(copy, stream)
                os.close(copy)
