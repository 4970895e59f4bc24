"""Draws tokens from a language model, each from softmax(scores / temperature)."""

from collections.abc import Iterator
from math import inf
from typing import Any

import torch
from torch import Tensor


@torch.no_grad()
def draw_tokens(
    model: Any, prompt: Tensor, steps: int, temperature: float, seed: int, never: int
) -> Iterator[int]:
    """Goes on from the `prompt`'s tokens for ever. A temperature of 0 takes the likeliest token.

    A model with no `carry` method has no state to keep, and reads the last `steps` tokens again.
    """
    random = torch.Generator().manual_seed(seed)
    x, state = prompt[None], None
    while True:
        if hasattr(model, "carry"):
            scores, state = model.carry(x, state)
            x = x[:, :0]
        else:
            scores = model(x := x[:, -steps:])
        z = scores[0, -1].cpu().double()
        z[never] = -inf
        if temperature:
            p = ((z - z.max()) / temperature).softmax(dim=0)
            token = torch.multinomial(p, 1, generator=random)
        else:
            token = z.argmax()
        yield int(token)
        x = torch.cat([x, token.view(1, 1).to(x.device)], dim=1)
