"""The recurrent weights, gate by gate."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from handgrad.gradients.statistics import norms
from handgrad.models.recurrent.conversion import OURS
from handgrad.models.recurrent.module import RecurrentModule

SQUARINGS = 18  # for about five digits


def gate_scalars(model: nn.Module, gradients: Mapping[Tensor, Tensor]) -> dict[str, float]:
    """For each gate's part of each W_hh that has one of `gradients`: its size and its spectrum."""
    scalars = {}
    for module_name, module in model.named_modules():
        kind = module if isinstance(module, RecurrentModule) else OURS.get(type(module))
        for name, W_hh in module.named_parameters(recurse=False) if kind else ():
            if (
                kind is None
                or not name.startswith("weight_hh")
                or W_hh not in gradients
                or W_hh.dim() != 2
                or W_hh.is_complex()
            ):
                continue
            gates, suffix = kind.equations.gates, name.removeprefix("weight_hh")
            W = W_hh.detach().double().unflatten(0, (len(gates), -1))
            if (
                W.shape[1] != W.shape[2]
            ):  # from one step's units to the next, through the projection
                W = (
                    W
                    @ getattr(module, f"weight_hr{suffix}", W[0].T.new_zeros(W[0].T.shape))
                    .detach()
                    .double()
                )
            radii, squared = spectral_radius(torch.cat([W, W.mT @ W])).chunk(2)
            figures = {
                "grad_norm": norms(gradients[W_hh].chunk(len(gates))),
                "spectral_radius": radii,
                "singular_value": squared.sqrt(),
            }
            layer = f"{module_name or type(module).__name__.lower()}{suffix.replace('_', '.', 1)}"
            for figure, values in figures.items():
                for gate, value in zip(gates, values.tolist(), strict=True):
                    scalars[f"gates/{layer}/{figure}/{gate}"] = value
    return scalars


def spectral_radius(W: Tensor) -> Tensor:
    """ρ = lim ‖Wⁿ‖^(1/n), by repeated squaring: faster than eigenvalues, and safe from NaN."""
    sizes = []
    for _ in range(SQUARINGS + 1):
        sizes.append(W.flatten(1).norm(dim=1))
        W = (W / sizes[-1].clamp(min=1e-300)[:, None, None]).hardshrink(1e-100)  # no slow denormals
        W = W @ W
    return (0.5 ** torch.arange(SQUARINGS + 1).to(W) @ torch.stack(sizes).log()).exp()
