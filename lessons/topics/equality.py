"""The hand-written cells beside torch.nn's, step by step"""

from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from handgrad.lessons.page import Page, Seed
from handgrad.models import GRU, LSTM, RNN, trace


def explain(
    page: Page, cell: Literal["lstm", "gru", "rnn"] = "lstm", steps: Annotated[int, 2, 2000] = 50,
    hidden: Annotated[int, 1, 512] = 16, seed: Seed = 0,
) -> None:  # fmt: skip
    kind: Any = {"lstm": LSTM, "gru": GRU, "rnn": RNN}[cell]
    theirs = kind.twin(8, hidden).double()
    x = torch.randn(steps, 4, 8, dtype=torch.float64, requires_grad=True)

    def run(layer: Any) -> tuple[Tensor, ...]:
        """The output, and the gradients of a loss on its last step."""
        output, _ = layer(x)
        dx, d_output, *dW = torch.autograd.grad(output[-1].sum(), [x, output, *layer.parameters()])
        return output.detach(), dx, torch.cat([d.flatten() for d in dW]), d_output

    page.say(
        f"The same weights and input go through torch.nn.{kind.__name__} and each engine, "
        "in float64."
    )
    *wanted, d_output = run(theirs)
    errors, hidden_view = page.panels(2)
    rows = []
    for engine in ("autograd", "manual", "compiled"):
        ours = kind(8, hidden, engine=engine).double()
        ours.load_state_dict(theirs.state_dict())
        with trace(ours) as traced:
            gaps = [(a - b).abs() for a, b in zip(run(ours), wanted, strict=False)]
        rows.append((engine, *(gap.max() for gap in gaps)))
        errors.plot(gaps[0].amax((1, 2)), label=engine)
    page.table(["engine", "output error", "input gradient error", "weight gradient error"], rows, 2)

    page.say(
        "torch.nn shows only the gradient of its output. This loss reads the last step alone, so "
        "that is zero at every other. `trace` gives the total dL/dh, through every later step."
    )
    page.show("output's gradient at the first step", d_output[0].norm(), 3)
    for state, gradient in traced["l0"].grads.items():
        page.show(f"‖dL/d{state}‖ at the first step", gradient[0].norm(), 3)
        hidden_view.plot(gradient.norm(dim=(1, 2)).log10(), label=f"dL/d{state}, from trace")
    hidden_view.plot(d_output.norm(dim=(1, 2)).log10(), "ko", label="all that torch.nn shows")
    errors.set(xlabel="time step", title="Largest error in the output")
    hidden_view.set(xlabel="time step", title="log₁₀ of the gradient's norm")
    for axes in (errors, hidden_view):
        axes.legend(fontsize=8)
