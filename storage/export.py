"""A trained model for use without handgrad: weights for torch.nn's layers, and ONNX."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from handgrad.errors import UserError
from handgrad.models import Recurrent
from handgrad.models.data_shape import DataShape
from handgrad.models.layers.operation import Layer
from handgrad.models.packing import last_outputs
from handgrad.models.sequence import SequenceModel
from handgrad.models.twins import torch_twin
from handgrad.storage.files import as_json
from handgrad.storage.trained import Trained

WEIGHTS = "state_dict.pt"
PREPARATION = "preparation.json"
ONNX = "model.onnx"
TOLERANCE = 1e-4  # relative to the largest output, or absolute if that is below 1


class ExportedFile(NamedTuple):
    content: bytes
    remark: str  # printed beside the file's name


def make_files(trained: Trained, with_onnx: bool) -> tuple[nn.Module, dict[str, ExportedFile]]:
    """The model in torch.nn's layers, and the files of its export by name. Nothing is written."""
    data_shape = trained.preparation.data_shape
    model = trained.model.float()
    twin = equal_twin(model, data_shape)
    exported = {
        WEIGHTS: ExportedFile(weights_file(twin), "weights for the layers above"),
        PREPARATION: ExportedFile(
            as_json(trained.preparation.for_export()).encode(),
            "the models take and give prepared values, and this says how to get them",
        ),
    }
    if with_onnx:
        exported[ONNX] = ExportedFile(*onnx_file(twin, model, data_shape))
    return twin, exported


def require_no_export(folder: Path) -> None:
    for name in (WEIGHTS, PREPARATION, ONNX):
        if (folder / name).exists():
            raise UserError(f"{folder / name} exists: choose another --output")


def weights_file(twin: nn.Module) -> bytes:
    content = io.BytesIO()
    torch.save({name: tensor.contiguous() for name, tensor in twin.state_dict().items()}, content)
    return content.getvalue()


def remove_outdated_onnx(folder: Path, weights: bytes) -> bool:
    """Delete the ONNX file of an earlier export of other weights. Return whether there was one."""
    onnx, earlier = folder / ONNX, folder / WEIGHTS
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
    """The largest difference, in the sense of TOLERANCE. It is 1 for a wrong shape or for NaN."""
    if found.shape != wanted.shape:
        return 1
    scale = wanted.abs().max().clamp(min=1)
    return ((found - wanted).abs().max() / scale).nan_to_num(1).item()


def input_names(data_shape: DataShape) -> list[str]:
    names = ["x"]
    if data_shape.padded:
        names.append("lengths")
    if data_shape.side_size:
        names.append("side")
    return names


@torch.no_grad()
def onnx_file(twin: nn.Module, model: nn.Module, data_shape: DataShape) -> tuple[bytes, str]:
    """Return the ONNX file, and a sentence that says how it was checked.

    Tracing `model`'s own time loop would fix the number of steps. So its torch.nn `twin` is traced,
    and onnxruntime must then agree with `model` on inputs of other sizes.
    """
    if any(isinstance(module, Recurrent) for module in model.modules()):
        raise UserError(
            "a plain cell has no equal among ONNX's recurrent layers: add --no-onnx for its weights"
        )
    try:
        import onnx  # noqa: F401  # torch's exporter needs it
        import onnxruntime
    except ImportError as error:
        raise UserError(
            'ONNX needs more packages: pip install ".[onnx]", or add --no-onnx'
        ) from error
    steps = data_shape.input_shape[_steps_axis(data_shape) - 1]
    any_length = _takes_any_length(twin, model, data_shape, steps)
    other_steps = steps + 7 if any_length else steps
    trials = [(1, steps), (5, other_steps)]  # each is a batch size and a length
    try:
        content = _trace(twin, data_shape, any_length)
        session = onnxruntime.InferenceSession(content)
        worst = max(_onnx_gap(session, model, data_shape, *trial) for trial in trials)
    except Exception as error:
        # The exporter and onnxruntime raise many kinds of error, which share no narrower base.
        cause = str(error).strip().splitlines()[0][:200]
        raise UserError(f"this model has no ONNX form ({cause}): add --no-onnx") from error
    if worst > TOLERANCE:
        raise UserError(f"ONNX's answers differ from the model's by {worst:.1e}: add --no-onnx")
    if any_length:
        sizes = [f"batch {batch} of {length} steps" for batch, length in trials]
    else:
        sizes = [f"batch {batch}" for batch, _ in trials]
    return content, f"onnxruntime agrees within {worst:.0e} at {' and '.join(sizes)}"


def _steps_axis(data_shape: DataShape) -> int:
    """The steps of an image are its rows, which come after its batch and channel axes."""
    return 2 if len(data_shape.input_shape) == 3 else 1


def _takes_any_length(twin: nn.Module, model: nn.Module, data_shape: DataShape, steps: int) -> bool:
    for longer in (steps + 3, 2 * steps + 8):
        if not _takes(model, data_shape.example(2, longer)):
            return False
    # An image is a sequence only to a recurrent layer.
    return _steps_axis(data_shape) == 1 or any(isinstance(m, nn.RNNBase) for m in twin.modules())


def _trace(twin: nn.Module, data_shape: DataShape, any_length: bool) -> bytes:
    names = input_names(data_shape)
    dynamic_axes = {name: {0: "batch"} for name in [*names, "output"]}
    if any_length:
        dynamic_axes["x"][_steps_axis(data_shape)] = "steps"
        if data_shape.every_step:
            dynamic_axes["output"][1] = "steps"
    content = io.BytesIO()
    # The exporter's warnings are silenced, because the result is checked against the model anyway.
    with _silence():
        torch.onnx.export(
            _traceable(twin, data_shape),
            data_shape.example(2),
            content,  # type: ignore[arg-type]
            dynamo=False,  # The dynamo exporter unrolls recurrent layers to the example's length.
            input_names=names,
            output_names=["output"],
            dynamic_axes=dynamic_axes,
        )
    return content.getvalue()


def _onnx_gap(
    session: Any, model: nn.Module, data_shape: DataShape, batch: int, steps: int
) -> float:
    inputs = data_shape.example(batch, steps)
    arrays = [tensor.numpy() for tensor in inputs]
    (found,) = session.run(None, dict(zip(input_names(data_shape), arrays, strict=True)))
    return _gap(torch.from_numpy(found), model(*inputs))


def _takes(model: nn.Module, inputs: Sequence[Tensor]) -> bool:
    try:
        model(*inputs)
    except (RuntimeError, ValueError):
        return False
    return True


class _FromPaddedOutput(nn.Module):
    """A sequence model that reads its answer from the outputs at each sequence's true ends.

    The exporter can follow a packed sequence to its padded output, but not to its final state.
    """

    def __init__(self, twin: SequenceModel) -> None:
        super().__init__()
        self.steps, self.output = deepcopy(twin), twin.output
        self.steps.every_step = True
        self.steps.add_module("output", nn.Identity())

    def forward(self, x: Tensor, lengths: Tensor, side: Tensor | None = None) -> Tensor:
        outputs = self.steps(x, lengths, side)
        return self.output(last_outputs(outputs, lengths, self.steps.directions))


def _traceable(twin: nn.Module, data_shape: DataShape) -> nn.Module:
    if isinstance(twin, SequenceModel) and data_shape.padded and not data_shape.every_step:
        return _FromPaddedOutput(twin).eval()
    return twin


@contextmanager
def _silence() -> Iterator[None]:
    """Discard all output. The exporter's C++ bypasses sys.stdout, so the descriptors are moved."""
    kept = {stream: os.dup(stream) for stream in (1, 2)}
    with Path(os.devnull).open("wb") as nowhere, warnings.catch_warnings(action="ignore"):
        try:
            for stream in kept:
                os.dup2(nowhere.fileno(), stream)
            yield
        finally:
            for stream, copy in kept.items():
                os.dup2(copy, stream)
                os.close(copy)
