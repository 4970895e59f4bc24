"""What a model's cells compute, in a few numbers: a stored run notices if one has been edited."""

import torch
from torch import nn

from handgrad.errors import UserError
from handgrad.models.recurrent.module import RecurrentModule


def marks(model: nn.Module) -> dict[str, list[float]]:
    """Each built-in cell's new states, for the same made-up arguments."""
    found = {}
    for layer in model.modules():
        if isinstance(layer, RecurrentModule) and type(layer).__module__.startswith("handgrad."):
            cell, count = layer.equations, len(layer.equations.arguments)
            made_up = 3 * torch.arange(8.0 * count, dtype=torch.float64).sin().view(count, 1, 8)
            with torch.random.fork_rng([]):
                torch.random.default_generator.manual_seed(0)
                new = cell.forward(dict(zip(sorted(cell.arguments), made_up, strict=True)))
            found[type(layer).__name__] = torch.cat([new[s] for s in cell.states], 1)[0].tolist()
    return found


def require_same_cells(model: nn.Module, stored: dict[str, list[float]], run: object) -> None:
    for name, now in marks(model).items():
        then = stored.get(name, now)
        if len(now) != len(then) or not torch.tensor(now).allclose(torch.tensor(then), atol=1e-6):
            raise UserError(
                f"the {name}'s equations are not those that {run} was trained with: "
                "undo the edit, or train in a new run_dir"
            )
