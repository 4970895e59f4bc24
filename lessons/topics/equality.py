"""The hand-written cells beside torch.nn's, step by step"""

from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from handgrad.lessons.page import Page, Seed
from handgrad.models import GRU, LSTM, RNN, trace


def explain(
    page: Page,
    cell: Literal["lstm", "gru", "rnn"] = "lstm",
    steps: Annotated[int, 2, 2000] = 50,
    hidden: Annotated[int, 1, 512] = 16,
    seed: Seed = 0,
) -> None:
    kind: Any = {"lstm": LSTM, "gru": GRU, "rnn": RNN}[cell]
    theirs = kind.twin(8, hidden).double()
    x = torch.randn(steps, 4, 8, dtype=torch.float64, requires_grad=True)

    def run(layer: Any) -> tuple[Tensor, ...]:
        """Return the output, and the gradients of the input, the weights and the output.

        The loss is the sum of the output at the last step.
        """
        output, _ = layer(x)
        dx, d_output, *dW = torch.autograd.grad(output[-1].sum(), [x, output, *layer.parameters()])
        return output.detach(), dx, torch.cat([d.flatten() for d in dW]), d_output

    page.say(
        f"This lesson gives the same weights and the same input to torch.nn.{kind.__name__} and to "
        f"handgrad's {kind.__name__}, in float64. handgrad's layer runs once with each of its "
        "engines: `autograd` leaves the gradients to PyTorch, `manual` uses the derivatives "
        "written by hand, and `compiled` turns those into machine code. Each error in the table "
        "is the largest difference from torch.nn's result."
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
        "The loss L reads only the last time step. torch.nn can show the gradient of its output, "
        "but that holds only what the loss sends straight to each step, so it is zero at every "
        "step except the last. Yet the state h at an early step does affect the loss, through all "
        "the steps after it. handgrad's `trace` gives that total gradient, dL/dh, and for an LSTM "
        "also that of the cell state c. The bars ‖ ‖ mean a gradient's norm."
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
