"""One LSTM step, gate by gate"""

import torch
from torch import nn

from handgrad.errors import UserError
from handgrad.lessons.page import Page, Seed
from handgrad.models import LSTMCell, trace

# Each gate's activation, and the sentence that introduces it.
ROLES = {
    "f": ("σ", "The forget gate f decides how much of the old c to keep."),
    "i": ("σ", "The input gate i decides how much to write into c."),
    "g": (
        "tanh",
        "The candidate g is what may be written. It is not a gate: tanh puts it between −1 and 1. "
        "Other texts call it z or C̃.",
    ),
    "o": ("σ", "The output gate o decides how much of the new c to show in h."),
}


@torch.no_grad()
def explain(
    page: Page,
    x: tuple[float, ...] = (1, -0.5),
    h: tuple[float, ...] = (0.2, -0.1),
    c: tuple[float, ...] = (0.8, -1.5),
    seed: Seed = 0,
) -> None:
    if len(h) != len(c):
        raise UserError(f"h and c must be equally long, got {len(h)} and {len(c)} numbers")
    x_t, h_prev, c_prev = (torch.tensor(v, dtype=torch.float64) for v in (x, h, c))
    cell = LSTMCell(len(x), len(h), engine="manual").double()
    twin = nn.LSTMCell(len(x), len(h)).double()
    for parameter in cell.parameters():
        parameter.uniform_(-1, 1).round_(decimals=1)  # short enough to check by hand
    with trace(cell) as traced:
        h_t, c_t = cell(x_t, (h_prev, c_prev))
    values = traced["cell"].values

    page.say(
        "This lesson works through one time step of an LSTM, with weights short enough to check "
        "by hand. The step takes an input x and two states from the step before: the output h, "
        "and the cell state c, which is the LSTM's memory. It makes a new c and a new h."
    )
    page.say(
        "Three gates control the step. Each has its own weights W and bias b, and ends in the "
        "sigmoid σ, so its values lie between 0 (shut) and 1 (open). Every gate reads the same "
        "vector u, which is the last output followed by the new input."
    )
    page.show("u = [h, x]", torch.cat([h_prev, x_t]))
    for gate, (squash, role) in ROLES.items():
        page.say(role)
        page.show(f"W_{gate}", cell.gate_matrix(gate), 4)
        page.show(f"b_{gate}", cell.gate_bias(gate), 4)
        page.show(f"{gate} = {squash}(W_{gate} u + b_{gate})", values[gate], 4)
    page.say(
        "The new c is what the forget gate keeps plus what the input gate writes, and the new h "
        "is made from it. The sign ⊙ multiplies element by element. The last line is torch.nn's "
        "result for the same weights."
    )
    kept = page.show("kept = f ⊙ c", values["f"] * c_prev, 4)
    written = page.show("written = i ⊙ g", values["i"] * values["g"], 4)
    page.show("new c = kept + written", c_t, 4)
    page.show("new h = o ⊙ tanh(new c)", h_t, 4)
    twin.load_state_dict(cell.state_dict())
    page.show("torch.nn.LSTMCell's h", twin(x_t, (h_prev, c_prev))[0], 4)
    page.say(
        "Notice that no matrix stands between the old c and the new one. A gradient that goes "
        "back along this path is only multiplied by f, so it survives for as long as f stays near "
        "1. The paths that go through h still pass through the matrices."
    )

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
