"""A learned first state for any plain cell."""

from typing import Any

import torch
from torch import Tensor, nn

from handgrad.compiler.reading.surroundings import Surroundings
from handgrad.errors import UserError
from handgrad.models.recurrent.plain.forms import Form, Start, find_form
from handgrad.models.recurrent.plain.nested import mapped, refilled, tensors


class LearnedStart(nn.Module):
    """The cell, with a parameter in place of each part of its first state that is all zeros.

    Any other part, such as a dropout mask, stays as the cell makes it. `x` is an example of one
    step's input, and `returns` is as for `Recurrent`.
    """

    def __init__(self, cell: nn.Module, x: Tensor, returns: str | None = None) -> None:
        super().__init__()
        self.cell = cell
        form = find_form(cell, x, None, returns)
        with Surroundings(cell).undoing(), torch.no_grad():
            is_hidden = form.start(cell, x) is None
            self._start = _start_from_zeros(cell, form, x) if is_hidden else form.start
            first = tensors(self._start(cell, x))
        self.initial = nn.ParameterDict()  # by each part's place in the state
        for place, part in enumerate(first):
            if part.is_floating_point() and part.shape[:1] == x.shape[:1] and not part.any():
                self.initial[str(place)] = nn.Parameter(torch.zeros_like(part[0]))
        if not self.initial:
            raise _not_from_zeros(cell)

    def init_state(self, x: Tensor) -> Any:
        state = self._start(self.cell, x)
        parts = tensors(state)
        for place, learned in self.initial.items():
            parts[int(place)] = parts[int(place)] + learned
        return refilled(state, parts)

    def forward(self, x: Tensor, *state: Any) -> Any:
        return self.cell(x, *state)


def _start_from_zeros(cell: nn.Module, form: Form, x: Tensor) -> Start:
    """For a cell that makes its own first state when given None. It must take None for zeros."""

    def step(state: Any) -> Any:
        with Surroundings(cell).undoing():
            return form.split(cell(*form.arguments(cell, x, state)))[1]

    from_none = step(None)

    def zeros(cell: nn.Module, x: Tensor) -> Any:
        return mapped(lambda part: x.new_zeros(len(x), *part.shape[1:]), from_none)

    has_rows = all(part.shape[:1] == x.shape[:1] for part in tensors(from_none))
    if not has_rows or not all(map(torch.equal, tensors(step(zeros(cell, x))), tensors(from_none))):
        raise _not_from_zeros(cell)
    return zeros


def _not_from_zeros(cell: nn.Module) -> UserError:
    return UserError(
        f"initial_state=learned replaces a first state of zeros, and {type(cell).__name__} makes "
        "another: leave the key out, or learn the state in the cell's init_state(x)"
    )
