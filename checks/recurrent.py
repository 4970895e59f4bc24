"""Recurrent layers and cells, handgrad's or anyone's, each beside its torch.nn twin."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from handgrad import models
from handgrad.checks.options import Options
from handgrad.checks.subject import Subject, Tensors, errors
from handgrad.errors import UserError
from handgrad.models.recurrent.conversion import OURS
from handgrad.models.recurrent.module import RecurrentModule

CLASSES: dict[str, type[nn.Module]] = {
    "lstm": models.LSTM,
    "gru": models.GRU,
    "rnn": models.RNN,
    "peephole_lstm": models.PeepholeLSTM,
    "lstm_cell": models.LSTMCell,
    "gru_cell": models.GRUCell,
    "rnn_cell": models.RNNCell,
}
FAMILIES = ("lstm", "gru", "rnn")  # those that torch.nn has


def subject(kind: type[nn.Module], engine: str | None, options: Options) -> Subject:
    """`engine` is None for a class that is not built on handgrad's driver."""
    is_cell = issubclass(kind, nn.RNNCellBase) or kind.__name__.endswith("Cell")
    keywords = _keywords(kind, is_cell, options)
    own = keywords | {"engine": engine} if engine else keywords
    module = kind(options.input_size, options.hidden_size, **own)
    if isinstance(module, RecurrentModule):  # let a wrong derivative run, to see where it errs
        module.equations = replace(module.equations, guarded=False)
    twin, no_twin = _twin(module, is_cell, keywords, options)
    if no_twin and options.against in FAMILIES:
        raise UserError(f"{kind.__name__} was not compared with {options.against}: {no_twin}")

    x = torch.randn(options.steps, options.batch, options.input_size)
    lengths = torch.randint(1, options.steps + 1, (options.batch,)) if options.packed else None
    call: Any = _call_cell if is_cell else partial(call_layer, options.batch_first, lengths)
    if twin and isinstance(module, RecurrentModule) and not module.twin:
        _order_gates_as(twin, module, partial(call, inputs={"input": x}))
    with torch.no_grad():
        final = call(twin or module, {"input": x})
    states = {
        name.replace("final", "initial"): torch.randn_like(s)
        for name, s in final.items()
        if name != "output"
    }
    return Subject(module, twin, {"input": x, **states}, call, timed=True, no_twin=no_twin)


def _keywords(kind: type[nn.Module], is_cell: bool, options: Options) -> dict[str, Any]:
    """Only the options that differ from torch.nn's defaults, so that simple classes work too."""
    names = [] if is_cell else ["num_layers", "batch_first", "dropout", "bidirectional"]
    if kind not in (models.GRU, models.RNN) and not is_cell:
        names.append("proj_size")
    if "nonlinearity" in inspect.signature(kind).parameters:
        names.append("nonlinearity")
    if options.dropout and (options.num_layers == 1 or options.device != "cpu") and not is_cell:
        raise UserError("--dropout needs --num-layers 2 or more, on the CPU")
    changed = {n: getattr(options, n) for n in names if getattr(options, n) != getattr(Options, n)}
    return changed | ({"bias": False} if options.no_bias else {})


def _twin(
    module: nn.Module, is_cell: bool, keywords: dict[str, Any], options: Options
) -> tuple[nn.Module | None, str | None]:
    """The torch.nn class that the weights fit, with those weights, or else why there is none."""
    if options.against == "none":
        return None, "--against none was given"
    if keywords.get("nonlinearity") == "identity":
        return None, "torch.nn has no RNN without an activation"
    names = FAMILIES if options.against == "auto" else [options.against]
    problem = ""
    for name in names:
        ours: Any = CLASSES[f"{name}_cell" if is_cell else name]
        kind, states = ours.twin, ours.equations.states
        if isinstance(module, RecurrentModule) and len(module.equations.states) != len(states):
            problem = f"its states do not fit ({', '.join(states)})"
            continue
        try:
            twin = kind(options.input_size, options.hidden_size, **keywords)
            twin.load_state_dict(module.state_dict())
        except (RuntimeError, TypeError, ValueError) as error:
            problem = f"its weights do not fit: {' '.join(str(error).split())}"
        else:
            return twin, None
    if options.against == "auto":
        problem = (
            "nn.LSTM, nn.GRU and nn.RNN have other states, or other names or shapes of weights"
        )
    return None, problem


@torch.no_grad()
def _order_gates_as(
    twin: nn.Module, module: RecurrentModule, run: Callable[[nn.Module], Tensors]
) -> None:
    """A cell may list its gates in any order. The weights are random, so they need not move."""
    equations, torchs = module.equations, OURS[type(twin)].equations.gates
    engine, module.engine = module.engine, "autograd"

    def error(gates: tuple[str, ...]) -> float:
        module.equations = replace(equations, gates=gates)
        torch.default_generator.manual_seed(0)  # the same dropout masks for both
        ours = run(module)["output"]
        torch.default_generator.manual_seed(0)
        return errors(ours, run(twin)["output"]).mean().item()

    def fits(gates: tuple[str, ...]) -> bool:  # a gate named f must be the forget gate
        return all(
            gate not in torchs or gate == role for gate, role in zip(gates, torchs, strict=True)
        )

    best = min(filter(fits, permutations(equations.gates)), key=error)
    module.equations, module.engine = replace(equations, gates=best), engine


def _given_state(inputs: Tensors) -> tuple[Any, ...]:
    """The `hx` argument, or no argument."""
    states = tuple(state for name, state in inputs.items() if name != "input")
    return (states,) if len(states) > 1 else states


def _named_states(state: Tensor | tuple[Tensor, ...]) -> Tensors:
    states = state if isinstance(state, tuple | list) else (state,)
    names = ["h", "c"] + [f"state {place}" for place in range(2, len(states))]
    return {f"final {name}": value for name, value in zip(names, states, strict=False)}


def call_layer(
    batch_first: bool, lengths: Tensor | None, layer: nn.Module, inputs: Tensors
) -> Tensors:
    x = inputs["input"]
    if lengths is not None:
        packed, state = layer(
            pack_padded_sequence(x, lengths, enforce_sorted=False), *_given_state(inputs)
        )
        output, _ = pad_packed_sequence(packed)
    else:
        output, state = layer(x.transpose(0, 1) if batch_first else x, *_given_state(inputs))
        output = output.transpose(0, 1) if batch_first else output
    return {"output": output, **_named_states(state)}


def _call_cell(cell: nn.Module, inputs: Tensors) -> Tensors:
    hx, outputs = _given_state(inputs), []
    for x_t in inputs["input"]:
        hx = (cell(x_t, *hx),)
        outputs.append(_named_states(hx[0])["final h"])
    return {"output": torch.stack(outputs), **_named_states(hx[0])}
