"""Spells out, as Python, how a step got a weight from the cell's own attributes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import resolve_name

from handgrad.compiler.reading.sources import Source
from handgrad.compiler.reading.tape import NUMBER, TENSOR, Note, Tape, name_of, places_in

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@", "pow": "**"}


class Speller:
    def __init__(self, tape: Tape, cell: nn.Module) -> None:
        self._tape = tape
        self._paths: dict[int, str] = {}
        for prefix, module in cell.named_modules(prefix="cell"):
            own = [*vars(module).items(), *module.named_parameters(recurse=False)]
            for name, x in [*own, *module.named_buffers(recurse=False)]:
                if isinstance(x, Tensor):
                    self._paths.setdefault(id(x), _path(f"{prefix}.{name}"))

    def source(self, source: Source) -> str:
        if source.place is None:
            return f"x.new_tensor({source.fixed.int().tolist()})"  # type: ignore[union-attr]
        code = self._tensor(source.place)
        for method, argument in source.methods:
            argument = argument.tolist() if isinstance(argument, Tensor) else argument
            code += (
                f"[{argument!r}]"
                if method == "__getitem__"
                else f".{method}({', '.join(map(str, argument))})"
            )
        return code

    def _tensor(self, place: int) -> str:
        tensor = self._tape.tensors[place]
        if place < self._tape.arguments:  # a weight can take only its shape from an argument
            return f"x.new_zeros(len(x), {', '.join(map(str, tensor.shape[1:]))})"
        notes = [Note(*note) for note in self._tape.notes if place in places_in(note[3])]
        if id(tensor) in self._paths and not notes:
            return self._paths[id(tensor)]
        made = [note for note in notes if (TENSOR, place) not in note.arguments]
        changed = any(name_of(note.function).endswith("_") for note in notes if note not in made)
        if len(made) != 1 or changed:
            return self._paths.get(id(tensor)) or f"x.new_tensor({tensor.tolist()})"
        code = self._call(made[0])
        return code if made[0].results == place else f"{code}[{made[0].results.index(place)}]"

    def _call(self, note: Note) -> str:
        name = name_of(note.function)
        arguments = [self._argument(x) for x in note.arguments]
        arguments += [f"{key}={self._argument(x)}" for key, x in note.options]
        path = resolve_name(note.function) or f"torch.{name}"
        if name == "__getitem__":
            return f"{arguments[0]}[{arguments[1]}]"
        if note.function.__name__ == "__get__":
            return f"{arguments[0]}.{name}"
        if not path.startswith("torch.Tensor."):
            return f"{path}({', '.join(arguments)})"
        if name in _OPERATORS and len(arguments) == 2:
            return f"({arguments[0]} {_OPERATORS[name]} {arguments[1]})"
        return f"{arguments[0]}.{name}({', '.join(arguments[1:])})"

    def _argument(self, x: Any) -> str:
        if isinstance(x, torch.device):
            return "x.device"
        if not isinstance(x, tuple):
            return repr(x)
        kind, *items = x
        if kind == TENSOR:
            return self._tensor(items[0])
        if kind == NUMBER:
            number = self._tape.numbers[items[0]]
            return repr(int(number) if number.is_integer() else number)
        codes = ", ".join(self._argument(item) for item in items)
        return (
            f"slice({codes})" if kind is slice else f"[{codes}]" if kind is list else f"({codes},)"
        )


def _path(dotted: str) -> str:
    """`layers.0.weight` is written `layers[0].weight`."""
    first, *rest = dotted.split(".")
    return first + "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in rest)
