"""Notices whether a step changes anything beside its results.

One noted step can stand for all later ones only if it does not. A cell that counts, logs or
remembers must run in the Python loop.
"""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from handgrad.compiler.graph import Obstacle
from handgrad.compiler.reading.reach import PLAIN, Reach
from handgrad.compiler.reading.tape import Tape
from handgrad.devices.random_state import random_state_kept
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
        ends = [
            (len(x), id(x[-1]) if x and isinstance(x, list | deque) else 0)
            for x in self._reach.long
        ]
        return [*ends, *(array.tobytes() for array in self._reach.arrays)]

    def is_current(self) -> bool:
        return _identical(self._values_now(), self._values) and self._summary_now() == self._summary

    def check_hooks(self) -> None:
        """Raise an Obstacle if one step can differ from the last without that being seen here."""
        if has_global_hooks():
            raise Obstacle("runs while a hook watches every module")
        if self._obstacle:
            raise Obstacle(self._obstacle)

    def check_unchanged(self, tape: Tape) -> None:
        if not self.is_current() and (name := self._changed_by(tape)):
            raise Obstacle(f"changes {name} at each step")

    def _changed_by(self, tape: Tape) -> str | None:
        """What the step on the tape has changed that the next step could notice, if anything.

        It may replace a tensor that it did not read, by one made from weights alone, as
        `weight_norm` does. Each further step would only do the same again.
        """
        values = self._values_now()
        if len(values) != len(self._values) or self._summary_now() != self._summary:
            return "a list, a dictionary or an array, or adds an attribute,"
        for old, new, name in zip(self._values, values, self._names(), strict=True):
            if old is new or (isinstance(old, PLAIN) and type(old) is type(new) and old == new):
                continue
            are_tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
            if not are_tensors or tape.has(old) or not tape.is_made_from_weights(new):
                return name
        return None

    def _names(self) -> Iterator[str]:
        """What to call each watched value."""
        for container in self._reach.containers:
            for key in container:
                yield f"`{key}`" if isinstance(container, dict) else "an item of a list"
        yield from (f"`{variable.name}`" for variable in self._reach.variables)

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Whatever the block does to the cell is undone, so that the cell can be tried out."""
        reach = self._reach
        containers = [*reach.containers, *(x for x in reach.long if not isinstance(x, tuple))]
        undo: list[Callable[[], Any]] = [partial(_restore, x, x.copy()) for x in containers]
        undo += [partial(variable.restore, next(iter(variable))) for variable in reach.variables]
        undo += [partial(np.copyto, x, x.copy()) for x in reach.arrays if x.flags.writeable]
        undo += map(_rewinder, [random, np.random, *reach.generators])
        undo += [x.reset_running_stats for x in reach.lazy if hasattr(x, "reset_running_stats")]
        with_numbers = [
            x for x in self.tensors.values() if x.layout == torch.strided and not x.is_meta
        ]
        undo += [partial(_restore_numbers, x, x.detach().clone()) for x in with_numbers]
        try:
            with random_state_kept({x.device for x in with_numbers}):
                yield
        finally:
            for step in undo:
                step()


def _rewinder(generator: Any) -> Callable[[], Any]:
    """Puts a source of random numbers back to where it is now. An iterator cannot be."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    if hasattr(generator, "get_state"):
        return partial(generator.set_state, generator.get_state())
    return lambda: None


def _restore_numbers(tensor: Tensor, old: Tensor) -> None:
    if tensor.shape != old.shape:
        tensor.data = old
    # Comparing would make a GPU wait, so there it is copied back in any case.
    elif (not tensor.is_cpu and tensor.is_contiguous()) or not torch.equal(tensor, old):
        with torch.inference_mode():  # in case the tensor was made in that mode
            tensor.data.copy_(old)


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
