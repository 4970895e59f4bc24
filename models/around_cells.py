"""Looking at a model, or trying it out, without disturbing the cells in its `Recurrent` layers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from handgrad.compiler.reading.reach import Reach
from handgrad.compiler.reading.surroundings import Surroundings
from handgrad.models.recurrent.plain import Recurrent


def modules_outside_cells(model: nn.Module) -> dict[str, nn.Module]:
    """By name, the modules that may take a hook. One that a cell uses would stop its compiling."""
    inside: set[nn.Module] = set()
    for cell in _cells(model):
        inside.update(cell.modules(), Reach(cell).modules)
    return {name: module for name, module in model.named_modules() if module not in inside}


@contextmanager
def cells_restored(model: nn.Module) -> Iterator[None]:
    """After the block, the cells' counters and buffers and all random numbers are as before it."""
    with ExitStack() as stack:
        for cell in _cells(model):
            stack.enter_context(Surroundings(cell).undoing())
        yield


def _cells(model: nn.Module) -> list[nn.Module]:
    """Several cells of one layer come as one list, which is a module too."""
    return [layer.cell for layer in model.modules() if isinstance(layer, Recurrent)]
