"""Recurrent layers and cells, handgrad's or anyone's, each beside its torch.nn twin."""

import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from handgrad import models
from handgrad.checks.options import Options
from handgrad.checks.subject import Subject, Tensors
from handgrad.errors import UserError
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
TWINS = {"lstm": (nn.LSTM, nn.LSTMCell), "gru": (nn.GRU, nn.GRUCell), "rnn": (nn.RNN, nn.RNNCell)}


def subject(kind: type[nn.Module], engine: str | None, options: Options) -> Subject:
    """`engine` is None for a class that is not built on handgrad's driver."""
    is_cell = issubclass(kind, models.RecurrentCell | nn.RNNCellBase) or kind.__name__.endswith(
        "Cell"
    )
    keywords = _keywords(kind, is_cell, options)
    own = keywords | {"engine": engine} if engine else keywords
    module = kind(options.input_size, options.hidden_size, **own)
    if isinstance(module, RecurrentModule):  # let a wrong derivative run, to see where it errs
        module.equations = replace(module.equations, guarded=False)
    twin = _twin(module, is_cell, keywords, options)

    x = torch.randn(options.steps, options.batch, options.input_size)
    lengths = torch.randint(1, options.steps + 1, (options.batch,)) if options.packed else None
    call: Any = _call_cell if is_cell else partial(_call_layer, options.batch_first, lengths)
    with torch.no_grad():
        final = call(twin or module, {"input": x})
    states = {
        name.replace("final", "initial"): torch.randn_like(s)
        for name, s in final.items()
        if name != "output"
    }
    return Subject(module, twin, {"input": x, **states}, call, timed=True)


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
) -> nn.Module | None:
    """The torch.nn class asked for, or the one the module names, or the one its weights fit."""
    if options.against == "none" or keywords.get("nonlinearity") == "identity":
        return None
    kinds: list[Any] = [
        pair[is_cell] for name, pair in TWINS.items() if options.against in ("auto", name)
    ]
    if options.against == "auto" and isinstance(module, RecurrentModule):
        kinds = [module.twin] if module.twin else []
    problem = ""
    for kind in kinds:
        try:
            twin = kind(options.input_size, options.hidden_size, **keywords)
            twin.load_state_dict(module.state_dict())
        except (RuntimeError, TypeError, ValueError) as error:
            problem = " ".join(str(error).split())
        else:
            return twin
    if options.against != "auto":
        raise UserError(
            f"{type(module).__name__}'s weights do not fit --against {options.against}: {problem}"
        )
    return None


def _given_state(inputs: Tensors) -> tuple[Any, ...]:
    """The `hx` argument, or no argument."""
    states = tuple(state for name, state in inputs.items() if name != "input")
    return (states,) if len(states) > 1 else states


def _named_states(state: Tensor | tuple[Tensor, ...]) -> Tensors:
    states = state if isinstance(state, tuple | list) else (state,)
    names = ["h", "c"] + [f"state {place}" for place in range(2, len(states))]
    return {f"final {name}": value for name, value in zip(names, states, strict=False)}


def _call_layer(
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
