"""Inside a trained LSTM: its gates shut noise out, and c changes more slowly than h"""

from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from handgrad.lessons.fitting import fit
from handgrad.lessons.page import Page, Seed
from handgrad.models import trace
from handgrad.models.building import build_model
from handgrad.models.form import Form
from handgrad.models.layers import CrossEntropyLoss

SYMBOLS, LEAD = 8, 3
MODELS: list[dict[str, Any]] = [
    {"name": "rnn", "hidden_size": 32},
    {"name": "lstm", "hidden_size": 32, "forget_bias": 3.0},
]


def examples(count: int, noise: int) -> tuple[Tensor, Tensor, Tensor]:
    """Random symbols, of which one is marked: the inputs, that symbol, and where it is."""
    symbols = torch.randint(SYMBOLS, (count, LEAD + noise))
    marks = one_hot(torch.randint(LEAD, (count,)), LEAD + noise)
    x = torch.cat([one_hot(symbols, SYMBOLS), marks[:, :, None]], dim=2).float()
    return x, symbols[marks.bool()], marks.bool()


def autocorrelation(v: Tensor) -> Tensor:
    """Of (time, batch, units) with itself one step later, averaged over the units."""
    v = v - v.mean((0, 1))
    now, later = v[:-1], v[1:]
    return (
        (now * later).sum((0, 1)) / (now.square().sum((0, 1)) * later.square().sum((0, 1))).sqrt()
    ).nanmean()


def useful_share(model: Any, x: Tensor, y: Tensor) -> Tensor:
    """The share of the last h's variance that the marked symbol explains."""
    h = model.recurrent(x)[0][:, -1]
    means = torch.stack([h[y == symbol].mean(0) for symbol in range(SYMBOLS)])
    return means[y].var(0).sum() / h.var(0).sum()


def trained(settings: dict[str, Any], noise: int, steps: int, seed: int) -> Any:
    model = build_model(settings, Form((LEAD + noise, SYMBOLS + 1), SYMBOLS), seed)

    def loss() -> Tensor:
        x, y, _ = examples(64, noise)
        return CrossEntropyLoss()(model(x), y)

    fit(model, loss, steps, lr=0.01)
    return model.requires_grad_(False)


def explain(
    page: Page, noise: tuple[Annotated[int, 1, 200], ...] = (1, 5, 20),
    steps: Annotated[int, 1, 5000] = 600, seed: Seed = 0,
) -> None:  # fmt: skip
    page.say(
        f"One of the first {LEAD} symbols is marked, and `noise` more follow. The task is "
        "to recall it. "
        "A plain RNN adds every input to its state; an LSTM can close its input gate. "
        "Each row trains "
        "both alike. The useful share is the part of the last h's variance that the "
        "marked symbol explains."
    )
    rows = []
    for count in noise:
        rnn, lstm = (trained(settings, count, steps, seed) for settings in MODELS)
        x, y, marks = examples(1000, count)
        recalls = [(model(x).argmax(1) == y).double().mean() for model in (rnn, lstm)]
        rows.append((count, *recalls, *(useful_share(model, x, y) for model in (rnn, lstm))))
    header = [f"{name}'s {what}" for what in ("recall", "useful share") for name in ("RNN", "LSTM")]
    page.table(["noise symbols", *header], rows, digits=2)
    with trace(lstm) as traced:
        lstm(x)
    values = traced["recurrent.l0"].values

    page.say(
        "The last LSTM's mean gates, and how alike each of its states is from one step to the next:"
    )
    for gate in "if":
        page.show(f"{gate} at the mark", values[gate][marks.T].mean(), 3)
        page.show(f"{gate} in the noise after it", values[gate][LEAD:].mean(), 3)
    for state in "ch":
        page.show(f"lag-1 autocorrelation of {state}", autocorrelation(values[state]), 3)

    for axes, name in zip(page.panels(3, 2, size=(4, 2.6)), "ifogch", strict=True):
        value = values[name][:, 0].T
        reach = value.abs().max().item()
        colours: Any = (
            {"cmap": "viridis", "vmin": 0, "vmax": 1}
            if name in "ifo"
            else {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
        )
        axes.figure.colorbar(axes.imshow(value.numpy(), aspect="auto", **colours))
        axes.plot(marks[0].nonzero().item(), -1, "kv", clip_on=False)
        axes.set(title=name, xlabel="time step (▼ the mark)", ylabel="unit", yticks=[])
