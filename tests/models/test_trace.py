"""`trace` against a plain loop in which autograd keeps every step's gradient."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from handgrad.errors import UserError
from handgrad.models import GRU, LSTM, RNN, LSTMCell, trace
from support import ENGINES, leaf, outputs_and_gradients

every_engine = pytest.mark.parametrize("engine", ENGINES)


def plain_lstm(lstm, suffix, x):
    """The values at each step of one sequence, and a loss on the last step alone."""
    W_ih, W_hh, b_ih, b_hh, W_hr = lstm.weights(suffix)
    h, c = (x.new_zeros(size) for size in lstm.state_sizes)
    steps = []
    for x_t in x:
        a_i, a_f, a_g, a_o = (W_ih @ x_t + b_ih + W_hh @ h + b_hh).chunk(4)
        i, f, g, o = a_i.sigmoid(), a_f.sigmoid(), a_g.tanh(), a_o.sigmoid()
        c = f * c + i * g
        h = o * c.tanh() if W_hr is None else W_hr @ (o * c.tanh())
        h.retain_grad(), c.retain_grad()
        steps.append({"i": i, "f": f, "g": g, "o": o, "c": c, "h": h})
    (h.sum() + 2 * c.sum()).backward()
    values = {name: torch.stack([step[name] for step in steps]) for name in "ifgoch"}
    return values, {name: torch.stack([step[name].grad for step in steps]) for name in "hc"}


@every_engine
@pytest.mark.parametrize("proj_size", [0, 2])
def test_values_and_total_gradients(engine, proj_size):
    lstm = LSTM(3, 4, bidirectional=True, proj_size=proj_size, engine=engine, dtype=torch.float64)
    x, lengths = leaf(6, 3, 3), [4, 6, 1]
    with trace(lstm) as steps:
        _, (h, c) = lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))
        (h.sum() + 2 * c.sum()).backward()
    assert list(steps) == ["l0", "l0_reverse"]
    assert steps["l0"].lengths.tolist() == lengths
    for key, order in (("l0", lambda t: t), ("l0_reverse", lambda t: t.flip(0))):
        for b, length in enumerate(lengths):
            expected = plain_lstm(lstm, f"_{key}", order(x[:length, b]))
            for found, right in zip((steps[key].values, steps[key].grads), expected, strict=True):
                own = {name: order(tensor[:length, b]) for name, tensor in found.items()}
                torch.testing.assert_close(own, right, atol=1e-12, rtol=0)
                assert not any(tensor[length:, b].any() for tensor in found.values())


@every_engine
def test_gradient_of_a_linear_rnn_goes_as_powers_of_its_matrix(engine):
    rnn = RNN(1, 3, nonlinearity="identity", batch_first=True, engine=engine)
    rnn.weight_hh_l0.data = 0.5 * torch.eye(3)
    with trace(rnn) as steps:
        output, _ = rnn(torch.randn(2, 5, 1))
        assert steps["l0"].grads == {}
        torch.autograd.grad(output[:, -1].sum(), rnn.weight_ih_l0)
    assert steps["l0"].grads["h"][:, 0, 0].tolist() == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]


@every_engine
def test_tracing_changes_no_result_and_stops_at_the_end_of_the_block(engine):
    model, x = nn.ModuleDict({"encoder": GRU(3, 4, 2, engine=engine)}), torch.randn(5, 2, 3)
    untraced = outputs_and_gradients(model.encoder, x)
    with trace(model) as steps:
        traced = outputs_and_gradients(model.encoder, x)
    torch.testing.assert_close(traced, untraced, atol=0, rtol=0)
    model.encoder.reset_parameters()
    model.encoder(torch.randn(9, 2, 3))
    assert list(steps) == ["encoder.l0", "encoder.l1"]
    assert list(steps["encoder.l1"].values) == ["r", "z", "n", "h"]
    torch.testing.assert_close(steps["encoder.l1"].values["h"], untraced[0])


@every_engine
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_values_without_gradients(engine, mode):
    lstm = LSTM(3, 4, engine=engine)
    with mode(), trace(lstm) as steps:
        output, _ = lstm(torch.randn(5, 3))
        torch.testing.assert_close(steps["l0"].values["h"][:, 0], output)


@every_engine
def test_each_call_of_a_cell_is_a_step(engine):
    cell, x, state = LSTMCell(3, 4, engine=engine, dtype=torch.float64), leaf(5, 3), None
    with trace(cell) as steps:
        for x_t in x:
            state = cell(x_t, state)
        (state[0].sum() + 2 * state[1].sum()).backward()
    found = [
        {n: t[:, 0] for n, t in part.items()}
        for part in (steps["cell"].values, steps["cell"].grads)
    ]
    torch.testing.assert_close(found, list(plain_lstm(cell, "", x)))


@every_engine
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_activation_checkpointing(engine, use_reentrant):
    lstm, x, seen = LSTM(3, 4, engine=engine, dtype=torch.float64), leaf(5, 2, 3), []
    for wrap in (lambda f, x: f(x), partial(checkpoint, use_reentrant=use_reentrant)):
        with trace(lstm) as steps:
            wrap(lambda x: lstm(x)[0], x)[-1].sum().backward()
        seen.append([steps["l0"].values, steps["l0"].grads])
    torch.testing.assert_close(*seen)


def test_torch_layers_point_to_convert():
    with pytest.raises(UserError, match="convert"), trace(nn.LSTM(3, 4)):
        pass
