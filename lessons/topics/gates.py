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

SYMBOLS = 8
LEAD = 3  # the mark is on one of this many first symbols
UNITS = 32
FORGET_BIAS = 3.0
MODELS: dict[str, dict[str, Any]] = {
    "RNN": {"name": "rnn"},
    "unopened LSTM": {"name": "lstm"},
    "LSTM": {"name": "lstm", "forget_bias": FORGET_BIAS},
}
LEARNED = 0.9  # the recall from which a network is said to have learned the task
SHUT = 0.1  # gates count as shut if a step writes less than this share of what the mark does


def examples(count: int, noise: int) -> tuple[Tensor, Tensor, Tensor]:
    """Make sequences of random symbols, with one marked symbol in each.

    Returns the inputs, the marked symbols, and a mask that is true at each mark.
    """
    symbols = torch.randint(SYMBOLS, (count, LEAD + noise))
    marks = one_hot(torch.randint(LEAD, (count,)), LEAD + noise)
    x = torch.cat([one_hot(symbols, SYMBOLS), marks[:, :, None]], dim=2).float()
    return x, symbols[marks.bool()], marks.bool()


def autocorrelation(v: Tensor) -> Tensor:
    """The correlation of v, (time, batch, units), with v a step later, averaged over the units."""
    v = v - v.mean((0, 1))
    now, later = v[:-1], v[1:]
    covariance = (now * later).sum((0, 1))
    scale = (now.square().sum((0, 1)) * later.square().sum((0, 1))).sqrt()
    return (covariance / scale).nanmean()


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
    sentences = [f"The last row has noise={noise}, and guessing would get {1 / SYMBOLS:.1%}."]
    for name, recall in recalls.items():
        verb = "learned" if recall >= LEARNED else "did not learn"
        sentences.append(f"The {name} {verb} the task ({recall:.0%}).")
    if recalls["unopened LSTM"] < LEARNED <= recalls["LSTM"]:
        sentences.append(
            "So gates alone were not enough here: the forget gates also had to start open."
        )
    page.say(" ".join(sentences))


def show_writing(page: Page, values: dict[str, Tensor], y: Tensor, marks: Tensor) -> None:
    page.say(
        "Now look inside the LSTM of the last row, the one that started open. At each step, its "
        "cell state c becomes f ⊙ c + i ⊙ g, where ⊙ multiplies element by element. The forget "
        "gate f says how much of c to keep, g is a candidate for what to write, and the input "
        "gate i says how much of g to write. One might expect it to write at the mark, and to "
        "shut its gates during the noise. The means below test that."
    )
    for gate in ("i", "f"):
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
            "By then the marked symbol is no longer in the input, and it can reach the gates only "
            "through h. So the cell mostly writes again what it already holds."
        )


def show_speeds(page: Page, values: dict[str, Tensor]) -> None:
    page.say(
        "Finally, how fast do the two states, c and h, change? The mean step is how far a state "
        "moves from one time step to the next. It depends on the state's scale, and h stays "
        "within ±1 while c has no bound. The lag-1 autocorrelation is the correlation between a "
        "state and itself one step later. It does not depend on scale, and the nearer it is to 1, "
        "the more slowly the state changes."
    )
    step, correlation = {}, {}
    for state in ("c", "h"):
        step[state] = values[state].diff(dim=0).abs().mean().item()
        correlation[state] = autocorrelation(values[state]).item()
        page.show(f"mean step of {state}", step[state], 3)
        page.show(f"lag-1 autocorrelation of {state}", correlation[state], 3)
    slower = "c" if correlation["c"] > correlation["h"] else "h"
    difference = abs(correlation["c"] - correlation["h"])
    page.say(
        f"A step moves c {step['c'] / step['h']:.2g} times as far as h. By autocorrelation, "
        f"{slower} is the slower of the two: its autocorrelation is higher by {difference:.2g}."
    )


def draw_sequence(axes: Axes, name: str, value: Tensor, mark: int) -> None:
    """Draw `value`, (time, units). A gate lies between 0 and 1, and the others can be negative."""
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
        "This lesson trains networks on a test of memory. A network reads a sequence of random "
        f"symbols. One of the first {LEAD} is marked, and `noise` more symbols follow those "
        f"{LEAD}. At the end, the network has to say which symbol was marked."
    )
    page.say(
        f"For each amount of noise, three networks of {UNITS} units train on the same batches. The "
        "RNN and the “unopened LSTM” start as torch.nn's layers do, which puts that LSTM's forget "
        "gates near ½. The network called “LSTM” starts with its forget gates open, that is, near "
        f"1 (forget_bias={FORGET_BIAS:g})."
    )
    page.say(
        "The first table gives the recall, which is the share of new sequences that a network "
        "gets right. The second gives the useful share: how much of the variance of the network's "
        "last output h is explained by the marked symbol. At 1, h depends on nothing else."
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
