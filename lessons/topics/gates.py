"""Recall through noise: what an LSTM needs to learn it, and what its gates then do"""

from typing import Annotated, Any

import torch
from matplotlib.axes import Axes
from torch import Tensor
from torch.nn.functional import one_hot

from handgrad.lessons.fitting import fit
from handgrad.lessons.page import Page, Seed
from handgrad.models import trace
from handgrad.models.building import build_model
from handgrad.models.data_shape import DataShape
from handgrad.models.layers import CrossEntropyLoss

SYMBOLS, LEAD, UNITS = 8, 3, 32
FORGET_BIAS = 3.0
MODELS: dict[str, dict[str, Any]] = {
    "RNN": {"name": "rnn"},
    "unopened LSTM": {"name": "lstm"},
    "LSTM": {"name": "lstm", "forget_bias": FORGET_BIAS},
}
LEARNED = 0.9  # the recall from which a network is said to have learned the task
SHUT = 0.1  # gates count as shut if a step writes less than this share of what the mark does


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


def useful_share(v: Tensor, y: Tensor) -> float:
    """The share of the variance of v, (batch, ...), that the marked symbols y explain."""
    means = torch.stack([v[y == symbol].mean(0) for symbol in range(SYMBOLS)])
    return (means[y].var(0).sum() / v.var(0).sum()).item()


def trained(settings: dict[str, Any], noise: int, steps: int, seed: int) -> Any:
    data_shape = DataShape((LEAD + noise, SYMBOLS + 1), SYMBOLS)
    model = build_model(settings | {"hidden_size": UNITS}, data_shape, seed)
    torch.manual_seed(seed)  # every network gets the same batches

    def loss() -> Tensor:
        x, y, _ = examples(64, noise)
        return CrossEntropyLoss()(model(x), y)

    fit(model, loss, steps, lr=0.01)
    return model.requires_grad_(False)


def say_who_learned(page: Page, recalls: dict[str, float], noise: int) -> None:
    sentences = [f"With noise={noise}, where guessing gets {1 / SYMBOLS:.1%}:"]
    for name, recall in recalls.items():
        verb = "learned" if recall >= LEARNED else "did not learn"
        sentences.append(f"The {name} {verb} the task ({recall:.0%}).")
    if recalls["unopened LSTM"] < LEARNED <= recalls["LSTM"]:
        sentences.append("So gates alone were not enough here: it took the open start.")
    page.say(" ".join(sentences))


def show_writing(page: Page, values: dict[str, Tensor], y: Tensor, marks: Tensor) -> None:
    page.say("The last row's LSTM. Each step keeps f ⊙ c and writes i ⊙ g. These are means:")
    for gate in "if":
        page.show(f"{gate} at the mark", values[gate][marks.T].mean(), 3)
        page.show(f"{gate} in the noise after it", values[gate][LEAD:].mean(), 3)
    written = values["i ⊙ g"]  # (time, batch, units)
    at_mark = page.show("|i ⊙ g| at the mark", written[marks.T].abs().mean(), 3)
    in_noise = page.show("|i ⊙ g| in the noise after it", written[LEAD:].abs().mean(), 3)
    share = useful_share(written[LEAD:].transpose(0, 1), y)
    page.show("useful share of i ⊙ g in the noise", share, 3)

    ratio = (in_noise / at_mark).item()
    verdict = "shut in the noise" if ratio < SHUT else "do not shut in the noise"
    page.say(
        f"Its gates {verdict}: a step there writes {ratio:.2g} times as much as the mark. "
        f"The marked symbol explains {share:.0%} of the variance of those writes."
    )
    if ratio >= SHUT and share > 0.5:
        page.say(
            "That symbol has left the input by then, and reaches the gates only through h. "
            "So the cell mostly writes again what it already holds."
        )


def show_speeds(page: Page, values: dict[str, Tensor]) -> None:
    page.say(
        "How fast its states change. The mean step is in the state's own units, and h stays within "
        "±1 while c has no bound. The autocorrelation does not depend on scale: 1 is slowest."
    )
    step, alike = {}, {}
    for state in "ch":
        step[state] = values[state].diff(dim=0).abs().mean().item()
        alike[state] = autocorrelation(values[state]).item()
        page.show(f"mean step of {state}", step[state], 3)
        page.show(f"lag-1 autocorrelation of {state}", alike[state], 3)
    slower = "c" if alike["c"] > alike["h"] else "h"
    page.say(
        f"A step moves c {step['c'] / step['h']:.2g} times as far as h. By autocorrelation, "
        f"{slower} is the slower, with a lead of {abs(alike['c'] - alike['h']):.2g}."
    )


def draw_sequence(axes: Axes, name: str, value: Tensor, mark: int) -> None:
    """`value` is (time, units). Gates run from 0 to 1, and the rest have a sign."""
    reach = value.abs().max().item()
    colours: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
    if name in ("i", "f", "o"):
        colours = {"cmap": "viridis", "vmin": 0, "vmax": 1}
    axes.figure.colorbar(axes.imshow(value.T.numpy(), aspect="auto", **colours))
    axes.plot(mark, -1, "kv", clip_on=False)
    axes.set(title=name, xlabel="time step (▼ the mark)", ylabel="unit", yticks=[])


def explain(
    page: Page,
    noise: tuple[Annotated[int, 1, 200], ...] = (1, 5, 20),
    steps: Annotated[int, 1, 5000] = 600,
    seed: Seed = 0,
) -> None:
    page.say(
        f"One of the first {LEAD} symbols is marked, and `noise` more follow. The task is to "
        f"recall it. In each row, three networks of {UNITS} units train on the same batches. The "
        "RNN and the unopened LSTM start as torch.nn's do, which puts the forget gates near ½. The "
        f"LSTM starts with them open (forget_bias={FORGET_BIAS:g}). The useful share is the part "
        "of the last h's variance that the marked symbol explains."
    )
    recall_rows, share_rows = [], []
    for count in noise:
        models = {name: trained(settings, count, steps, seed) for name, settings in MODELS.items()}
        x, y, marks = examples(1000, count)
        recalls, shares = {}, {}
        for name, model in models.items():
            h, _ = model.recurrent(x)  # (batch, time, units)
            recalls[name] = (model(x).argmax(1) == y).double().mean().item()
            shares[name] = useful_share(h[:, -1], y)
        recall_rows.append((count, *recalls.values()))
        share_rows.append((count, *shares.values()))
    for what, rows in (("recall", recall_rows), ("useful share", share_rows)):
        page.table(["noise symbols", *(f"{name}'s {what}" for name in MODELS)], rows, digits=2)
    say_who_learned(page, recalls, noise[-1])

    with trace(models["LSTM"]) as traced:
        models["LSTM"](x)
    values = dict(traced["recurrent.l0"].values)
    values["i ⊙ g"] = values["i"] * values["g"]
    show_writing(page, values, y, marks)
    show_speeds(page, values)

    mark = int(marks[0].nonzero())
    panels = page.panels(3, 2, size=(4, 2.6))
    for axes, name in zip(panels, ("i", "f", "o", "i ⊙ g", "c", "h"), strict=True):
        draw_sequence(axes, name, values[name][:, 0], mark)
