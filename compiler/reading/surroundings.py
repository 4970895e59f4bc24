"""Notices whether a step changes anything beside its results.

One noted step can stand for all later ones only if it does not. A cell that counts, logs or
remembers must run in the Python loop.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from handgrad.compiler.reading.reach import PLAIN, Reach
from handgrad.compiler.reading.tape import Tape
from handgrad.private_apis.torch_modules import has_global_hooks, has_hook_that_matters


class Surroundings:
    """What a cell can reach, as it was when this was made."""

    def __init__(self, cell: nn.Module) -> None:
        reach = self._reach = Reach(cell)
        self.cell, self.tensors = cell, reach.tensors
        self._views: list[Iterable[Any]] = [*map(_view, reach.containers), *reach.variables]
        self._values, self._summary = self._values_now(), self._summary_now()
        hooked = [module for module in reach.modules if has_hook_that_matters(module)]
        self._obstacle = (
            f"has a hook on {type(hooked[0]).__name__}" if hooked else reach.unwatchable
        )

    def _values_now(self) -> list[Any]:
        return list(chain.from_iterable(self._views))

    def _summary_now(self) -> list[Any]:
        return [*map(len, self._reach.long), *(array.tobytes() for array in self._reach.arrays)]

    def is_current(self) -> bool:
        return _identical(self._values_now(), self._values) and self._summary_now() == self._summary

    def obstacle(self) -> str | None:
        """What can make one step differ from the last, without being seen here."""
        return "runs while a hook watches every module" if has_global_hooks() else self._obstacle

    def changed_by(self, tape: Tape) -> bool:
        """Whether the step on the tape has changed anything that the next step could notice.

        It may replace a tensor that it did not read, by one made from weights alone, as
        `weight_norm` does. Each further step would only do the same again.
        """
        if self.is_current():
            return False
        values = self._values_now()
        if len(values) != len(self._values) or self._summary_now() != self._summary:
            return True
        for old, new in zip(self._values, values, strict=True):
            if old is new or (isinstance(old, PLAIN) and type(old) is type(new) and old == new):
                continue
            are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
            if not are_tensors or tape.has(old) or not tape.is_made_from_weights(new):
                return True
        return False

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Whatever the block does to the cell is undone, so that the cell can be tried out."""
        containers, variables = self._reach.containers, self._reach.variables
        contents = [container.copy() for container in containers]
        values = [next(iter(variable)) for variable in variables]
        buffers = [
            x for x in self.tensors.values() if not x.requires_grad and x.layout == torch.strided
        ]
        numbers = [buffer.clone() for buffer in buffers]
        pythons_chance, numpys_chance = random.getstate(), np.random.get_state()
        try:
            with torch.random.fork_rng({x.device for x in self.tensors.values() if x.is_cuda}):
                yield
        finally:
            random.setstate(pythons_chance)
            np.random.set_state(numpys_chance)
            for container, content in zip(containers, contents, strict=True):
                _restore(container, content)
            for variable, value in zip(variables, values, strict=True):
                variable.restore(value)
            for buffer, old in zip(buffers, numbers, strict=True):
                if not buffer.is_meta and not torch.equal(buffer, old):
                    buffer.data.copy_(old)


def _view(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _identical(xs: list[Any], ys: list[Any]) -> bool:
    return len(xs) == len(ys) and all(map(is_, xs, ys))


def _restore(container: Any, content: Any) -> None:
    if not _identical(list(_view(container)), list(_view(content))):
        container.clear()
        if isinstance(container, dict | set):
            container.update(content)
        else:
            container.extend(content)
