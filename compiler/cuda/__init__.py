"""The CUDA back end: hands each call to the form that has proved itself on this GPU."""

from collections.abc import Callable, Sequence

from torch import Tensor

from handgrad.compiler.cuda.passes import Form
from handgrad.compiler.cuda.verdicts import chosen_form
from handgrad.compiler.derivatives import Wanted
from handgrad.compiler.request import Arrays, Request, Results


def is_ready(call: Callable[[], tuple[Request, Arrays]]) -> bool:
    return chosen_form(*call()) is not None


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
