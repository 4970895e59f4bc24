"""RNN, GRU and LSTM equal torch.nn's, over every option and under every engine."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence

from handgrad.models import GRU, LSTM, RNN, GRUCell, LSTMCell, PeepholeLSTM, RNNCell
from support import ENGINES, HAND_DERIVED, assert_same, leaf, tensors, twins

LAYERS, CELLS = [RNN, GRU, LSTM], [RNNCell, GRUCell, LSTMCell]


def draw_state(draw, layer, *leading):
    states = tuple(leaf(*leading, size) for size in layer.state_sizes)
    return (states if len(states) > 1 else states[0]) if draw(st.booleans()) else None


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", LAYERS)
@settings(max_examples=100)
@given(st.data())
def test_layers(kind, engine, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    features, hidden = draw(st.integers(1, 20)), draw(st.integers(1, 40))
    time, batch = draw(st.integers(1, 7)), draw(st.integers(1, 9))
    options = {name: draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    options["num_layers"] = draw(st.integers(1, 3))
    if options["num_layers"] > 1:
        options["dropout"] = draw(st.sampled_from([0, 0.4]))
    if kind is RNN:
        options["nonlinearity"] = draw(st.sampled_from(["tanh", "relu"]))
    if kind is LSTM and draw(st.booleans()):
        options["proj_size"] = draw(st.integers(0, hidden - 1))
    ours, theirs = twins(kind, features, hidden, engine=engine, **options)
    training = draw(st.booleans())

    form = draw(st.sampled_from(["batched", "unbatched", "sorted", "unsorted"]))
    x = leaf(batch, time, features) if options["batch_first"] else leaf(time, batch, features)
    if form == "unbatched":
        x = leaf(time, features)
    elif form != "batched":
        lengths = draw(st.lists(st.integers(1, time), min_size=batch, max_size=batch))
        lengths = sorted(lengths, reverse=True) if form == "sorted" else lengths
        x = pack_padded_sequence(x, lengths, options["batch_first"], form == "sorted")
    hx = draw_state(draw, ours, len(ours.suffixes), *([] if form == "unbatched" else [batch]))
    assert_same(ours.train(training), theirs.train(training), x, hx)
    if form.endswith("sorted"):
        torch.testing.assert_close(tuple(ours(x)[0])[1:], tuple(theirs(x)[0])[1:])
    with torch.no_grad():
        found, expected = (tensors(layer.eval()(x, hx)) for layer in (ours, theirs))
        torch.testing.assert_close(found, expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", CELLS)
@settings(max_examples=25)
@given(st.data())
def test_cells(kind, engine, data):
    draw = data.draw
    features, hidden = draw(st.integers(1, 9)), draw(st.integers(1, 20))
    options = {"bias": draw(st.booleans())}
    if kind is RNNCell:
        options["nonlinearity"] = draw(st.sampled_from(["tanh", "relu"]))
    ours, theirs = twins(kind, features, hidden, engine=engine, **options)
    batch = draw(st.lists(st.integers(1, 5), max_size=1))
    assert_same(ours, theirs, leaf(*batch, features), draw_state(draw, ours, *batch))


@pytest.mark.parametrize("engine", HAND_DERIVED)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (RNN, {}),
        (RNN, {"nonlinearity": "relu"}),
        (RNN, {"nonlinearity": "identity"}),
        (GRU, {"learn_initial_state": True}),
        (LSTM, {}),
        (LSTM, {"proj_size": 2}),
        (PeepholeLSTM, {"proj_size": 2, "learn_initial_state": True}),
    ],
)
def test_gradcheck(kind, options, engine):
    layer = kind(2, 3, bidirectional=True, dtype=torch.float64, engine=engine, **options)
    names, weights = zip(*layer.named_parameters(), strict=True)

    def function(x, *weights):
        packed = pack_padded_sequence(x, [2, 3], enforce_sorted=False)
        return tuple(
            tensors(functional_call(layer, dict(zip(names, weights, strict=True)), (packed,)))
        )

    assert torch.autograd.gradcheck(function, (leaf(3, 2, 2), *weights))


@pytest.mark.parametrize("kind", LAYERS + CELLS)
def test_same_seed_gives_the_same_weights_and_state_dicts_load_both_ways(kind):
    options = {"num_layers": 2, "bidirectional": True} if kind in LAYERS else {}
    options |= {"proj_size": 2} if kind is LSTM else {}
    torch.manual_seed(5)
    ours = kind(3, 4, **options)
    torch.manual_seed(5)
    theirs = kind.twin(3, 4, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("kind", LAYERS)
def test_positional_arguments_and_attributes(kind):
    arguments = (3, 4, 2, *(["relu"] if kind is RNN else []), False, True, 0.25, True)
    ours, theirs = twins(kind, *arguments, engine="auto")
    names = (
        "mode input_size hidden_size num_layers bias batch_first dropout bidirectional proj_size"
    )
    for name in names.split():
        assert getattr(ours, name) == getattr(theirs, name)
    torch.testing.assert_close(ours.all_weights, theirs.all_weights)
    assert ours.flatten_parameters() is None


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", LAYERS)
def test_empty_batch(kind, engine):
    assert_same(*twins(kind, 3, 4, bidirectional=True, engine=engine), leaf(5, 0, 3))


def zeros(*shape, dtype=torch.float64, **options):
    return torch.zeros(shape, dtype=dtype, **options)


BAD_CALLS = {
    "features": (LSTM, [zeros(5, 2, 7)], "3 input features, got 7"),
    "4-D": (GRU, [zeros(1, 5, 2, 3)], "got 4-D"),
    "1-D": (RNN, [zeros(3)], "got 1-D"),
    "dtype": (LSTM, [zeros(5, 2, 3, dtype=torch.float32)], "float64, got torch.float32"),
    "integers": (GRU, [zeros(5, 2, 3, dtype=torch.long)], "got torch.int64"),
    "no steps": (LSTM, [zeros(0, 2, 3)], "got 0"),
    "h's batch": (GRU, [zeros(5, 2, 3), zeros(1, 1, 4)], r"\(1, 2, 4\), got \(1, 1, 4\)"),
    "c's size": (LSTM, [zeros(5, 2, 3), (zeros(1, 2, 4), zeros(1, 2, 5))], r"c of .* \(1, 2, 5\)"),
    "h unbatched": (RNN, [zeros(5, 2, 3), zeros(1, 4)], r"got \(1, 4\)"),
    "h batched": (RNN, [zeros(5, 3), zeros(1, 1, 4)], r"got \(1, 1, 4\)"),
    "h's dtype": (GRU, [zeros(5, 2, 3), zeros(1, 2, 4, dtype=torch.float32)], "got torch.float32"),
    "h without c": (LSTM, [zeros(5, 2, 3), zeros(2, 2, 4)], r"each of \(h, c\)"),
    "cell features": (LSTMCell, [zeros(2, 7)], "got 7"),
    "cell 3-D": (GRUCell, [zeros(1, 2, 3)], "got 3-D"),
    "cell h 3-D": (RNNCell, [zeros(2, 3), zeros(1, 2, 4)], "got 3-D"),
    "cell h's batch": (GRUCell, [zeros(2, 3), zeros(1, 4)], r"got \(1, 4\)"),
    "cell dtype": (LSTMCell, [zeros(2, 3, dtype=torch.float32)], "got torch.float32"),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_calls_raise_what_torch_raises(case):
    kind, arguments, message = BAD_CALLS[case]
    ours, theirs = twins(kind, 3, 4, engine="auto")
    with pytest.raises((RuntimeError, ValueError)) as expected:
        theirs(*arguments)
    with pytest.raises(expected.type, match=message):
        ours(*arguments)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (LSTM, {"hidden_size": 0}),
        (LSTM, {"hidden_size": 2.0}),
        (LSTM, {"num_layers": 0}),
        (LSTM, {"dropout": 1.5}),
        (LSTM, {"dropout": True}),
        (LSTM, {"proj_size": 4}),
        (LSTM, {"proj_size": -1}),
        (GRU, {"proj_size": 2}),
        (RNN, {"proj_size": 2}),
        (RNN, {"nonlinearity": "gelu"}),
    ],
)
def test_bad_options_raise_what_torch_raises(kind, options):
    options = {"input_size": 3, "hidden_size": 4} | options
    with pytest.raises((TypeError, ValueError)) as expected:
        kind.twin(**options)
    with pytest.raises(expected.type):
        kind(**options)


def test_oversized_state_with_packed_input_is_refused():
    packed = pack_padded_sequence(torch.zeros(4, 2, 3), [2, 4], enforce_sorted=False)
    with pytest.raises(RuntimeError, match=r"\(1, 2, 4\), got \(1, 3, 4\)"):
        GRU(3, 4)(packed, torch.zeros(1, 3, 4))
