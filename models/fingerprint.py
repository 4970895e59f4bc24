"""What a model's code computes, in a few values. A stored run keeps them to notice an edit."""

import hashlib
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from math import sqrt

import torch
from torch import Tensor, nn

from handgrad.models.data_shape import DataShape
from handgrad.models.layers.operation import Layer
from handgrad.models.layers.proven import Written
from handgrad.models.recurrent.module import RecurrentModule
from handgrad.models.recurrent.plain import Recurrent
from handgrad.models.sequence import SequenceModel
from handgrad.models.source_digest import source_digests

MOST_TRIED = 10**7  # parameters; a larger model takes too long to copy


@dataclass
class Fingerprint:
    """Its fields are part of the checkpoint format. An empty one was not recorded."""

    cells: dict[str, list[float]]  # each built-in cell's new states, for made-up arguments
    edited_layers: dict[str, str] = field(default_factory=dict)  # hashes, by function
    answers: list[float] = field(default_factory=list)  # for made-up weights and inputs
    source: dict[str, str] = field(default_factory=dict)  # hashes of the user's own files

    @staticmethod
    def of(
        model: nn.Module, data_shape: DataShape, name: str, source: Mapping[str, bytes]
    ) -> "Fingerprint":
        """For a model as it was built, before any training."""
        return Fingerprint(
            cells=_cell_states(model),
            edited_layers=edited_layers(model),
            answers=_repeatable_answers(model, data_shape),
            source=source_digests(source, name.partition(":")[2]),
        )

    def change_since(self, then: "Fingerprint") -> str | None:
        """What has been edited, if anything, as the start of "... the run was trained with"."""
        if then.source:
            for file in sorted(self.source | then.source):
                if self.source.get(file) != then.source.get(file):
                    return f"{file} has changed from what"
        for name, states in self.cells.items():
            if not _close(states, then.cells.get(name, states)):
                return f"the {name}'s equations are not those that"
        for function in self.edited_layers | then.edited_layers:
            if self.edited_layers.get(function) != then.edited_layers.get(function):
                return f"{function}() in handgrad's layers has changed from what"
        if then.answers and self.answers and not _close(self.answers, then.answers):
            return "the code for this model gives other answers than the code that"
        return None

    def short(self) -> str:
        """For people, and for telling a sweep's rows apart."""
        numbers = [*self.answers, *(x for states in self.cells.values() for x in states)]
        text = repr(([f"{x:.3f}" for x in numbers], self.edited_layers, self.source))
        return hashlib.sha256(text.encode()).hexdigest()[:8]


def edited_layers(module: nn.Module) -> dict[str, str]:
    """The hash of each of its layers' functions that is no longer the proven one."""
    operations = [layer.operation for layer in module.modules() if isinstance(layer, Layer)]
    edited = {}
    for operation in operations:
        if operation.written_forward.is_edited():
            edited[operation.written_forward.name] = Written(operation.forward).fingerprint
        if operation.written_backward.is_edited():
            edited[operation.written_backward.name] = Written(operation.backward).fingerprint
    return edited


def _close(now: list[float], then: list[float]) -> bool:
    return len(now) == len(then) and torch.allclose(
        torch.tensor(now), torch.tensor(then), atol=1e-6, equal_nan=True
    )


def _waves(like: torch.Size) -> Tensor:
    """Made-up numbers from −1 to 1 that are the same on every machine."""
    return torch.arange(like.numel(), dtype=torch.float64).sin().view(like)


def _cell_states(model: nn.Module) -> dict[str, list[float]]:
    found = {}
    for layer in model.modules():
        if not isinstance(layer, RecurrentModule):
            continue
        cell = layer.equations
        origins = type(layer).__module__, getattr(cell.step, "__module__", "")
        if any(module.startswith("handgrad.") for module in origins):
            made_up = 3 * _waves(torch.Size([len(cell.arguments), 1, 8]))
            with torch.random.fork_rng([]):
                torch.random.default_generator.manual_seed(0)
                new = cell.forward(dict(zip(sorted(cell.arguments), made_up, strict=True)))
            found[type(layer).__name__] = torch.cat([new[s] for s in cell.states], 1)[0].tolist()
    return found


def _unlearned(model: nn.Module) -> list[Tensor]:
    return [buffer for buffer in model.buffers() if buffer.dim() > 0]


def _repeatable_answers(model: nn.Module, data_shape: DataShape) -> list[float]:
    """There are none for a user's model that is random, or that cannot run in float64."""
    try:
        with torch.random.fork_rng([]):
            first, second = _answers(model, data_shape), _answers(model, data_shape)
    except Exception:
        return []
    return first if first == second else []


@torch.no_grad()
def _answers(model: nn.Module, data_shape: DataShape) -> list[float]:
    """The end of the model's output, for made-up weights and inputs."""
    if sum(parameter.numel() for parameter in model.parameters()) > MOST_TRIED:
        return []
    if not all(map(torch.is_floating_point, _unlearned(model))):
        return []  # such as a permutation, drawn when the model was built
    copy = deepcopy(model).double().eval()
    for parameter in copy.parameters():
        parameter.copy_(_waves(parameter.shape) / sqrt(parameter.shape[1:].numel()))
    for buffer in filter(torch.is_floating_point, copy.buffers()):
        buffer.copy_(1 + _waves(buffer.shape) / 2)  # such as a variance
    for layer in copy.modules():
        if isinstance(layer, RecurrentModule | Recurrent):
            layer.engine = "autograd"  # so that nothing has to be compiled
    any_length = isinstance(model, SequenceModel) and (
        len(data_shape.input_shape) > 1 or data_shape.vocabulary
    )
    x, *others = data_shape.example(2, steps=3 if any_length else None)
    x = _waves(x.shape)
    if data_shape.vocabulary:
        x = (x.abs() * (data_shape.vocabulary - 1)).long()
    others = [_waves(other.shape) if other.is_floating_point() else other for other in others]
    return copy(x, *others).flatten()[-8:].tolist()
