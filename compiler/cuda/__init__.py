"""The CUDA back end: hands each call to the form that has proved itself on this GPU."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from handgrad.compiler.cuda.passes import Form
from handgrad.compiler.cuda.verdicts import chosen_form
from handgrad.compiler.derivatives import Wanted
from handgrad.compiler.request import Arrays, Request, Results


def is_ready(call: Callable[[], tuple[Request, Arrays]]) -> bool:
    request, arrays = call()
    # A graph of the caller's own would keep the addresses of tables that live for one call only.
    if arrays.states[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return chosen_form(request, arrays) is not None


def forward(request: Request, arrays: Arrays, keep: bool) -> Results:
    return _form(request, arrays).forward(request, arrays, keep)


def backward(
    request: Request,
    arrays: Arrays,
    kept: Sequence[Tensor],
    d_outputs: Sequence[Tensor | None],
    d_final: Sequence[Tensor | None],
    wanted: Wanted,
) -> tuple[Arrays, Sequence[Tensor]]:
    return _form(request, arrays).backward(request, arrays, kept, d_outputs, d_final, wanted)


def _form(request: Request, arrays: Arrays) -> Form:
    form = chosen_form(request, arrays)
    assert form is not None
    return form
