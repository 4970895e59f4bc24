"""The textbook pages, each beside the torch.nn network that it equals.

torch.nn runs on the page's own weights, through their declared mapping. Autograd takes torch.nn's
gradients back through that mapping, so both sides give a gradient for W_f, W_i and the rest.
"""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from handgrad.checks.options import Options
from handgrad.checks.recurrent import call_layer
from handgrad.checks.subject import Subject, Tensors
from handgrad.errors import UserError
from handgrad.models.textbook.lenet import LeNet
from handgrad.models.textbook.lstm import LSTM
from handgrad.models.textbook.mlp import MLP
from handgrad.models.textbook.rnn import RNN
from handgrad.models.textbook_twins import torch_network, torch_weights

PAGES: dict[str, type[nn.Module]] = {
    "textbook_mlp": MLP,
    "textbook_lenet": LeNet,
    "textbook_rnn": RNN,
    "textbook_lstm": LSTM,
}
OPTIONS_LACKED = (
    "num_layers",
    "proj_size",
    "nonlinearity",
    "dropout",
    "bidirectional",
    "batch_first",
    "packed",
    "no_bias",
)
LAMBDA = 0.25  # of the MLP's L2 penalty


class Twin(nn.Module):
    """Holds a copy of a page's weights, under the page's names, and runs torch.nn on them."""

    def __init__(self, page: nn.Module) -> None:
        super().__init__()
        for name, parameter in page.named_parameters(recurse=False):
            self.register_parameter(name, deepcopy(parameter))
        for name, parameter_list in page.named_children():
            self.add_module(name, deepcopy(parameter_list))
        # It is kept out of the submodules, since its own weights are never used.
        vars(self)["network"] = torch_network(page)

    def forward(self, *inputs: Any) -> Any:
        network = vars(self)["network"]
        return functional_call(network, torch_weights(self, network), inputs)


class MLPTwin(Twin):
    def cost(self, x: Tensor, y: Tensor, lambda_: float) -> Tensor:
        weights: Any = self.W
        return cross_entropy(self(x), y) + lambda_ / 2 * sum(W.square().sum() for W in weights)


class RecurrentTwin(Twin):
    """torch.nn's states have a leading axis for stacked layers, and a page's have none."""

    def forward(self, *inputs: Any) -> Any:
        x, state = inputs
        if isinstance(state, tuple):
            outputs, (h, c) = super().forward(x, (state[0][None], state[1][None]))
            return outputs, (h[0], c[0])
        outputs, h = super().forward(x, state[None])
        return outputs, h[0]


def page_like(kind: type[nn.Module]) -> type[nn.Module] | None:
    """The page that a class is, or is a student's copy of: one with the same names of weights."""
    if issubclass(kind, nn.RNNBase | nn.RNNCellBase):
        return None
    for page in PAGES.values():
        if issubclass(kind, page):
            return page
    for page in PAGES.values():
        if kind.__name__ == page.__name__ or page in (RNN, LSTM):
            expected = _weight_names(page, page)
            if _weight_names(kind, page) == expected:
                return page
    return None


def _weight_names(kind: type[nn.Module], page: type[nn.Module]) -> set[str] | None:
    try:
        with torch.random.fork_rng(devices=[]):
            module = kind(*_arguments(page, Options()))
    except Exception:  # it is no copy of this page, and the usual comparison will say what is wrong
        return None
    return {name for name, _ in module.named_parameters()}


def _arguments(page: type[nn.Module], options: Options) -> tuple[Any, ...]:
    if page is MLP:  # no matrix is square, so that a missing transpose cannot pass
        hidden = options.hidden_size
        return ([options.input_size, hidden + 2, hidden + 1, hidden],)
    if page is LeNet:
        return 1, options.hidden_size
    return options.input_size, options.hidden_size


def flags_lacked(options: Options) -> list[str]:
    """The flags given that ask for something which the pages leave out."""
    changed = [name for name in OPTIONS_LACKED if getattr(options, name) != getattr(Options, name)]
    return [f"--{name.replace('_', '-')}" for name in changed]


def subject(kind: type[nn.Module], page: type[nn.Module], options: Options) -> Subject:
    if flags := flags_lacked(options):
        raise UserError(f"a textbook network has one form only: leave out {flags[0]}")
    module = kind(*_arguments(page, options))
    for parameter in module.parameters():
        if parameter.dim() == 1:  # biases of 0 and 1 would hide slips
            parameter.data += 0.1 * torch.randn_like(parameter)
    if page is MLP:
        made = _mlp_subject(module, options)
    elif page is LeNet:
        made = _lenet_subject(module, options)
    else:
        made = _recurrent_subject(module, page is LSTM, options)
    own_name = page.__name__.lower()
    if options.against == "none":
        made.twin, made.no_twin = None, "--against none was given"
    elif options.against not in ("auto", own_name):
        raise UserError(f"the textbook {page.__name__} cannot be compared with {options.against}")
    return made


def _mlp_subject(module: nn.Module, options: Options) -> Subject:
    x = torch.randn(options.batch, options.input_size)
    y = torch.randint(options.hidden_size, (options.batch,))

    def call(mlp: Any, inputs: Tensors) -> Tensors:
        cost = mlp.cost(inputs["input"], inputs["target"], LAMBDA)
        return {"output": mlp(inputs["input"]), "output of cost()": cost}

    return Subject(module, MLPTwin(module), {"input": x, "target": y}, call)


def _lenet_subject(module: nn.Module, options: Options) -> Subject:
    x = torch.randn(options.batch, 1, 32, 32)

    def call(lenet: nn.Module, inputs: Tensors) -> Tensors:
        return {"output": lenet(inputs["input"])}

    return Subject(module, Twin(module), {"input": x}, call)


def _recurrent_subject(module: nn.Module, is_lstm: bool, options: Options) -> Subject:
    inputs = {
        "input": torch.randn(options.steps, options.batch, options.input_size),
        "initial h": torch.randn(options.batch, options.hidden_size),
    }
    if is_lstm:
        inputs["initial c"] = torch.randn(options.batch, options.hidden_size)
    call = partial(call_layer, False, None)  # time comes first, and all lengths are equal
    return Subject(module, RecurrentTwin(module), inputs, call, timed=True)
