"""One LSTM step, gate by gate"""

import torch
from torch import nn

from handgrad.errors import UserError
from handgrad.lessons.page import Page, Seed
from handgrad.models import LSTMCell, trace

ROLES = {
    "f": ("σ", "Forget: how much of c to keep."),
    "i": ("σ", "Input: how much to write."),
    "g": ("tanh", "Candidate: what to write. It is also called z or C̃, and is not a gate."),
    "o": ("σ", "Output: how much of c to show."),
}


@torch.no_grad()
def explain(
    page: Page, x: tuple[float, ...] = (1, -0.5), h: tuple[float, ...] = (0.2, -0.1),
    c: tuple[float, ...] = (0.8, -1.5), seed: Seed = 0,
) -> None:  # fmt: skip
    if len(h) != len(c):
        raise UserError(f"h and c must be equally long, got {len(h)} and {len(c)} numbers")
    x_t, h_prev, c_prev = (torch.tensor(v, dtype=torch.float64) for v in (x, h, c))
    cell, twin = (
        LSTMCell(len(x), len(h), engine="manual").double(),
        nn.LSTMCell(len(x), len(h)).double(),
    )
    for parameter in cell.parameters():
        parameter.uniform_(-1, 1).round_(decimals=1)  # short enough to check by hand
    with trace(cell) as traced:
        h_t, c_t = cell(x_t, (h_prev, c_prev))
    values = traced["cell"].values

    page.say("Every gate reads the same vector: the last output beside the new input.")
    page.show("u = [h, x]", torch.cat([h_prev, x_t]))
    for gate, (squash, role) in ROLES.items():
        page.say(role)
        page.show(f"W_{gate}", cell.gate_matrix(gate), 4)
        page.show(f"b_{gate}", cell.gate_bias(gate), 4)
        page.show(f"{gate} = {squash}(W_{gate} u + b_{gate})", values[gate], 4)
    page.say(
        "No matrix stands between the old c and the new, so a gradient that goes back along this "
        "path is only scaled by f. The paths through h still pass through the matrices."
    )
    kept = page.show("kept = f ⊙ c", values["f"] * c_prev, 4)
    written = page.show("written = i ⊙ g", values["i"] * values["g"], 4)
    page.show("new c = kept + written", c_t, 4)
    page.show("new h = o ⊙ tanh(new c)", h_t, 4)
    twin.load_state_dict(cell.state_dict())
    page.show("torch.nn.LSTMCell's h", twin(x_t, (h_prev, c_prev))[0], 4)

    gates, states = page.panels(2)
    bars = {"old c": c_prev, "kept": kept, "written": written, "new c": c_t, "new h": h_t}
    for axes, named in ((gates, {gate: values[gate] for gate in ROLES}), (states, bars)):
        for unit in range(len(h)):
            places = torch.arange(len(named)) + 0.8 * (unit + 0.5) / len(h) - 0.4
            heights = [value.flatten()[unit].item() for value in named.values()]
            axes.bar(places.numpy(), heights, 0.8 / len(h), label=f"unit {unit + 1}")
        axes.set_xticks(range(len(named)), named)
        axes.axhline(0, color="black", linewidth=0.5)
    gates.legend(fontsize=8)
