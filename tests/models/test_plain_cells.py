"""`Recurrent` against a Python loop that is written out here."""

import pickle
import random
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from handgrad.compiler.cpu import jit
from handgrad.errors import UserError
from handgrad.models import Recurrent, trace
from plain_cells import FORMULAS, KINDS, Formula, Normalised, Oscillator, Pair, TwoProducts, loop
from support import leaf, tensors, weighted_sum

HIDDEN = 8


def zeros(cell, batch):
    h = torch.zeros(batch, cell.hidden_size, dtype=torch.float64)
    return {Normalised: (h, h), Oscillator: Pair(h, h)}.get(type(cell), h)


def with_gradients(results, cell, *inputs):
    variables = [t for t in (*tensors(inputs), *cell.parameters()) if t.requires_grad]
    results = tensors(results)
    return [*results, *torch.autograd.grad(weighted_sum(results), variables, allow_unused=True)]


def assert_as_loop(layer, engine="compiled", x=None, oracle=None):
    """The oracle is another cell with the same weights, if running a cell changes it."""
    x, oracle = leaf(5, 3, 3) if x is None else x, oracle or layer.cell
    torch.manual_seed(1)
    found = with_gradients(layer(x), layer.cell, x)
    assert layer.engine_used == engine, layer.obstacle
    torch.manual_seed(1)
    expected = with_gradients(loop(oracle, x, zeros(oracle, x.shape[1])), oracle, x)
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=1e-10)


def formula(function, **options):
    return Recurrent(Formula(function).double(), **options)


@pytest.mark.parametrize("name", FORMULAS)
def test_each_operation(name):
    assert_as_loop(formula(FORMULAS[name]))


@pytest.mark.parametrize("shape", [(4, 1, 3), (3, HIDDEN, 3), (60, 13, 3)])
@pytest.mark.parametrize("kind", KINDS)
def test_whole_cells(kind, shape):
    assert_as_loop(Recurrent(kind(3, HIDDEN).double()), x=leaf(*shape))


@pytest.mark.parametrize(
    ("cell", "layer"), [(nn.LSTMCell, nn.LSTM), (nn.GRUCell, nn.GRU), (nn.RNNCell, nn.RNN)]
)
@pytest.mark.parametrize("lengths", [None, [2, 5, 1, 4]])
def test_stacks_and_directions_equal_torchs(cell, layer, lengths):
    theirs = layer(3, 6, 2, batch_first=True, bidirectional=True).double()
    cells = [cell(size, 6).double() for size in (3, 3, 12, 12)]
    for one, weights in zip(cells, theirs.all_weights, strict=True):
        one.weight_ih, one.weight_hh, one.bias_ih, one.bias_hh = weights
    ours = Recurrent(cells, batch_first=True, engine="compiled", bidirectional=True)
    x, h, c = leaf(4, 5, 3), leaf(4, 4, 6), leaf(4, 4, 6)
    given = x if lengths is None else pack_padded_sequence(x, lengths, True, enforce_sorted=False)
    is_lstm = cell is nn.LSTMCell
    output, final = ours(given, list(zip(h, c, strict=True)) if is_lstm else list(h))
    final = tuple(map(torch.stack, zip(*final, strict=True))) if is_lstm else torch.stack(final)
    expected = theirs(given, (h, c) if is_lstm else h)
    assert type(output) is type(expected[0])
    for found, right in zip(tensors((output, final)), tensors(expected), strict=True):
        torch.testing.assert_close(found, right, atol=1e-12, rtol=0)
        variables = [x, h, *theirs.parameters()]
        pair = (
            torch.autograd.grad(weighted_sum([y]), variables, retain_graph=True)
            for y in (found, right)
        )
        torch.testing.assert_close(*pair, atol=1e-10, rtol=0)


# The forms


class Base(nn.Module):
    hidden_size = HIDDEN

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3 + 2 * HIDDEN, 2 * HIDDEN).double()

    def step(self, x, y, z):
        return self.linear(torch.cat([x, y, z], 1)).tanh().chunk(2, 1)


class StateOnly(Base):
    def forward(self, x, state):
        return self.step(x, state[0], state[1])


class Spread(Base):
    def forward(self, x, y, z):
        return self.step(x, y, z)


class Flat(Base):
    def forward(self, x, y, z):
        y, z = self.step(x, y, z)
        return y, y, z


class Listed(Base):
    def forward(self, x, state):
        state = list(self.step(x, *state))
        return state[0], state


class OwnDefault(Base):
    def forward(self, x, state=None):
        return self.step(x, *(state or [x.new_ones(len(x), HIDDEN)] * 2))


class WithMethod(StateOnly):
    def init_state(self, x):
        return x.new_ones(len(x), HIDDEN), x.new_ones(len(x), HIDDEN)


@pytest.mark.parametrize("batch", [1, 2, 3])
@pytest.mark.parametrize(
    ("kind", "first"),
    [(StateOnly, 0), (Spread, 0), (Flat, 0), (Listed, 0), (OwnDefault, 1), (WithMethod, 1)],
)
def test_the_form_is_found(kind, first, batch):
    def step(cell, x_t, state):
        y, z = cell.step(x_t, *state)
        return y, (y, z)

    layer, x = Recurrent(kind(), engine="compiled"), leaf(4, batch, 3)
    start = [torch.full((batch, HIDDEN), first).double()] * 2
    given = (leaf(batch, HIDDEN), leaf(batch, HIDDEN))
    for ours, state in ((layer(x), start), (layer(x, given), given)):
        expected = with_gradients(loop(layer.cell, x, state, step), layer.cell, x)
        torch.testing.assert_close(with_gradients(ours, layer.cell, x), expected)
        assert type(ours[1]) is (list if kind is Listed else tuple)


def test_a_first_state_from_a_function_gets_its_gradient():
    cell, h, x = Formula(FORMULAS["sums"]).double(), leaf(HIDDEN), leaf(4, 2, 3)
    layer = Recurrent(cell, engine="compiled", initial_state=lambda x: h.expand(len(x), -1))
    expected = with_gradients(loop(cell, x, h.expand(2, -1)), cell, h)
    torch.testing.assert_close(with_gradients(layer(x), cell, h), expected)


def test_one_sequence_without_a_batch():
    layer, x = Recurrent(Oscillator(3, HIDDEN).double()), leaf(4, 3)
    output, state = layer(x[2:], layer(x[:2])[1])
    expected, final = loop(layer.cell, x[:, None], zeros(layer.cell, 1))
    torch.testing.assert_close((output, state.z), (expected[2:, 0], final.z[0]))


def test_two_forms_that_fit_are_not_guessed_between():
    class Either(Base):
        def forward(self, x, state=None):
            h = x.new_zeros(len(x), HIDDEN) if state is None else tensors(state)[-1]
            return self.step(x, h, h)

    with pytest.raises(UserError, match='returns="state" or returns="output, state"'):
        Recurrent(Either())(leaf(4, 3, 3))
    assert torch.is_tensor(Recurrent(Either(), returns="output, state")(leaf(4, 3, 3))[1])


def test_a_further_argument_is_not_taken_for_a_state():
    class Timed(Base):
        def forward(self, x, h, time):
            h, _ = self.step(x, h * time, h)
            return h, h

    with pytest.raises(UserError, match="h, time must all be states"):
        Recurrent(Timed())(leaf(4, 3, 3))


def test_a_cell_that_cannot_run_is_named_with_its_own_error():
    with pytest.raises(
        UserError, match=r"Normalised cannot be run .*\(2, 4\).*cannot be multiplied"
    ):
        Recurrent(Normalised(3, HIDDEN))(torch.randn(5, 2, 4))


@dataclass(frozen=True)
class Fields:
    y: torch.Tensor
    z: torch.Tensor | None


@pytest.mark.parametrize(
    ("first", "unpack", "pack"),
    [
        (lambda y: (y, None), lambda s: s, lambda y, z: (y, z)),
        (lambda y: Fields(y, y), lambda s: (s.y, s.z), Fields),
        (lambda y: {"z": y, "y": 2 * y}, lambda s: (s["y"], s["z"]), lambda y, z: {"y": y, "z": z}),
    ],
)
def test_other_kinds_of_state(first, unpack, pack):
    class Cell(Base):
        def forward(self, x, state):
            y, z = unpack(state)
            y, z = self.step(x, y, -y if z is None else z)
            return y, pack(y, z)

    layer, x, state = Recurrent(Cell(), engine="compiled"), leaf(5, 3, 3), first(leaf(3, HIDDEN))
    (found, final), (expected, right) = layer(x, state), loop(layer.cell, x, state)
    torch.testing.assert_close((found, unpack(final)), (expected, unpack(right)))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript_runs_in_the_loop():
    class Scripted(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden_size, self.linear = HIDDEN, nn.Linear(3, HIDDEN).double()

        def forward(self, x, h):
            h = torch.tanh(self.linear(x) + h)
            return h, h

    assert_as_loop(Recurrent(torch.jit.script(Scripted())), "autograd")


# It is never wrong

CORNERS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "hardtanh": F.hardtanh,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "softshrink": F.softshrink,
    "hardshrink": F.hardshrink,
    "abs": torch.abs,
    "clamp": lambda a: a.clamp(-1, 0.5) + a.clamp_min(0) + a.clamp_max(3),
    "clamp to tensors": lambda a: a.clamp(torch.zeros_like(a), a.new_ones(())),
    "round": lambda a: a * a.round() + a.fmod(2),
    "amax": lambda a: a.abs() / a.clamp(max=6.5).abs().amax(1, keepdim=True),
    "logaddexp": lambda a: torch.logaddexp(a, -a),
    "norm": lambda a: F.normalize(0 * a) + (0 * a).norm(dim=1, keepdim=True) + a,
}


@pytest.mark.parametrize("name", CORNERS)
def test_gradients_at_corners_are_torchs(name):
    class Cell(nn.Module):
        hidden_size = 12

        def forward(self, x, h):
            return (CORNERS[name](x) + h,) * 2

    x = torch.tensor([-6, -3, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 3, 6, 0]).double().expand(2, 2, -1)
    assert_as_loop(Recurrent(Cell()), x=x.clone().requires_grad_())


def test_a_weight_that_is_clamped_in_place():
    def clamping(m, a, h):
        m.v.data.clamp_(-0.2, 0.2)
        return (a + m.v * h).tanh()

    assert_as_loop(formula(clamping))


SCALE = 1.0


def test_whatever_the_cell_reads_takes_effect_at_the_next_call(monkeypatch):
    layer = formula(lambda m, a, h: m.squash(SCALE * a) * m.gain + (h / 2 if m.training else 0))
    layer.cell.squash, layer.cell.gain = nn.Tanh(), 1
    assert_as_loop(layer)
    loaded = len(jit._LOADED)
    for layer.cell.gain in (0.5, 0.25, 3):
        monkeypatch.setitem(globals(), "SCALE", SCALE * 0.9)
        assert_as_loop(layer)
    assert_as_loop(layer, x=leaf(9, 7, 3))
    assert len(jit._LOADED) == loaded
    for edit in (layer.eval, lambda: setattr(layer.cell, "squash", nn.Sigmoid())):
        edit()
        assert_as_loop(layer)
    layer.cell.hh = nn.Sequential(nn.Linear(HIDDEN, 2), nn.Linear(2, HIDDEN)).double()
    assert_as_loop(layer)


def test_an_exponent_or_an_index_may_change():
    layer = formula(lambda m, a, h: a.sigmoid()[:, m.order] ** m.exponent)
    layer.cell.order = torch.arange(HIDDEN)
    for layer.cell.exponent in (2, 3, 1.5, 2):
        assert_as_loop(layer)
        layer.cell.order.copy_(torch.randperm(HIDDEN))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        lambda m: prune.random_unstructured(m, "weight", 0.5),
    ],
)
def test_computed_weights(change):
    layer = formula(lambda m, a, h: a.tanh())
    change(layer.cell.hh)
    for _ in range(2):
        assert_as_loop(layer)
        with torch.no_grad():
            for parameter in layer.parameters():
                parameter.mul_(0.9)


def test_a_stored_mask_with_a_row_for_each_example():
    layer = formula(lambda m, a, h: a.tanh() * m.mask)
    for _ in range(2):
        layer.cell.mask = torch.rand(3, HIDDEN).double()
        assert_as_loop(layer)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        return (a > 0).to(a.dtype)

    @staticmethod
    def backward(ctx, d):
        return d / 2


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, a: a)
    backward = staticmethod(lambda ctx, d: -d)


def _counting(m, a, h):
    m.t += 1
    return a.tanh() if m.t % 4 else h


def _counting_in_a_buffer(m, a, h):
    return a.tanh() / m.count.add_(1).item()


def _counting_in_a_list(m, a, h):
    m.seen.append(0)
    return a.tanh() if len(m.seen) < 4 else h


def _remembering(m, a, h):
    m.last, last = a, m.last
    return (a + last).tanh()


def _with_a_hook(m, a, h):
    a.register_hook(lambda d: d / 2)
    return a.tanh()


def _with_a_hook_on_the_state(m, a, h):
    if h.requires_grad:
        h.register_hook(lambda d: d.clamp(-0.1, 0.1))
    return (a + h).tanh()


def _importing(m, a, h):
    import random

    return a.tanh() * (random.random() < 2)


@dataclass(slots=True)
class Clock:
    n: int = 0


def _counting_in_slots(m, a, h):
    m.clock.n += 1
    return a.tanh() / m.clock.n


NOT_COMPILABLE = {
    "mixes examples": lambda m, a, h: (a - a.mean(0)).tanh(),
    "in flip|treats each|mixes": lambda m, a, h: a.flip(0).tanh(),
    "branch": lambda m, a, h: a.tanh() if a[0, 0].item() > 0 else a.sigmoid(),
    "in conv1d": lambda m, a, h: F.conv1d(a[:, None], m.v[None, None, :3], padding=1)[:, 0],
    "own gradient": lambda m, a, h: Spike.apply(a),
    "own gradient, with": lambda m, a, h: a.tanh() + Spike.apply(h - 0.1),
    "autograd.Function or": lambda m, a, h: a.tanh() + Reversed.apply(h),
    "in requires_grad": _with_a_hook_on_the_state,
    "uses the module random": _importing,
    "changes `n`": _counting_in_slots,
    "weights or buffers": lambda m, a, h: a.tanh() * m.v.data.mul_(0.9).clone(),
    "own gradient|unseen code": lambda m, a, h: Reversed.apply(a).tanh(),
    "in numpy": lambda m, a, h: a * torch.from_numpy(np.tanh(a.detach().numpy())),
    "all examples share": lambda m, a, h: a.tanh() @ F.dropout(m.M),
    "in argsort": lambda m, a, h: a.gather(1, a.argsort(1)).tanh(),
    "dtype torch.float32": lambda m, a, h: a.float().tanh().double(),
    "in register_hook": _with_a_hook,
    "changes `t` at each step": _counting,
    "changes a list": _counting_in_a_list,
    "changes `last`": _remembering,
    "buffers in place": _counting_in_a_buffer,
}


@pytest.mark.parametrize("reason", NOT_COMPILABLE)
def test_what_cannot_be_compiled_runs_in_the_loop(reason):
    cell = Formula(NOT_COMPILABLE[reason]).double()
    cell.t, cell.seen, cell.last = 0, [], torch.zeros(())
    cell.clock = Clock()
    cell.register_buffer("count", torch.zeros(()))
    oracle, named = deepcopy(cell), deepcopy(cell)
    assert_as_loop(Recurrent(cell), "autograd", oracle=oracle)
    assert (cell.t, cell.seen, cell.count) == (oracle.t, oracle.seen, oracle.count)
    with pytest.raises(UserError, match=reason) as raised:
        Recurrent(named, engine="compiled")(leaf(5, 3, 3))
    if "flip" not in reason:
        assert "plain_cells.py:" in str(raised.value)


CALLS = 0


def test_a_global_counter_a_hook_and_pythons_own_random_numbers():
    def counting(m, a, h):
        global CALLS
        CALLS += 1
        return a.tanh()

    formula(counting)(leaf(5, 3, 3))
    assert CALLS == 5

    layer, seen = formula(lambda m, a, h: a.tanh()), []
    layer(leaf(5, 3, 3))
    with layer.cell.hh.register_forward_hook(lambda *_: seen.append(0)):
        layer(leaf(5, 3, 3))
    assert len(seen) == 5
    assert_as_loop(layer)

    layer, x = formula(lambda m, a, h: a.tanh() if random.random() < 0.5 else h), leaf(20, 3, 3)
    random.seed(0)
    found = layer(x)
    random.seed(0)
    torch.testing.assert_close(found, loop(layer.cell, x, zeros(layer.cell, 3)))


def test_packed_input_with_a_cell_that_reads_the_batch_size():
    layer, x = formula(lambda m, a, h: a.tanh() / len(a)), leaf(3, 2, 3)
    found, _ = pad_packed_sequence(layer(pack_padded_sequence(x, [3, 2]))[0])
    both, h = loop(layer.cell, x[:2], zeros(layer.cell, 2))
    alone, _ = loop(layer.cell, x[2:, :1], h[:1])
    torch.testing.assert_close(found[:, 0], torch.cat([both[:, 0], alone[:, 0]]))
    assert "size of the batch" in layer.obstacle


@pytest.mark.parametrize(
    ("noisy", "mean", "variance"),
    [
        (lambda ones: F.dropout(ones, 0.2), 1, 0.25),
        (lambda ones: (torch.rand_like(ones) < 0.3).to(ones), 0.3, 0.21),
        (lambda ones: torch.bernoulli(0.3 * ones), 0.3, 0.21),
        (lambda ones: ones * ones.new_empty(ones.shape).bernoulli_(0.3), 0.3, 0.21),
        (lambda ones: ones + 2 * torch.randn(ones.shape, dtype=ones.dtype), 1, 4),
    ],
)
def test_noise_has_the_right_statistics_and_repeats_with_the_seed(noisy, mean, variance):
    layer, x = formula(lambda m, a, h: noisy(0 * a + 1), engine="compiled"), leaf(200, 50, 3)
    torch.manual_seed(1)
    y = layer(x)[0].detach()
    torch.manual_seed(1)
    assert torch.equal(y, layer(x)[0])
    assert not torch.equal(y, layer(x)[0])
    assert y.mean() == pytest.approx(mean, abs=0.02)
    for axis in range(3):  # it is new for each step, example and unit
        assert y.var(axis).mean() == pytest.approx(variance, rel=0.03)


def test_the_gradient_goes_through_the_same_dropout_mask():
    layer, x = formula(lambda m, a, h: F.dropout(a, 0.3).tanh(), engine="compiled"), leaf(3, 2, 3)

    def seeded(x):
        torch.manual_seed(0)
        return layer(x)[0]

    assert torch.autograd.gradcheck(seeded, x)


# Among torch's other tools


def test_second_derivatives_and_transforms():
    layer, x = Recurrent(Normalised(3, 4).double()), leaf(3, 2, 3)
    assert torch.autograd.gradgradcheck(lambda x: layer(x)[0], x)
    (expected,) = torch.autograd.grad(layer(x)[0].sum(), x)
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x)[0].sum())(x), expected)
    found = torch.autograd.grad(checkpoint(layer, x, use_reentrant=False)[0].sum(), x)
    torch.testing.assert_close(found[0], expected)


def test_inside_a_compiled_model():
    layer, x = Recurrent(TwoProducts(3, HIDDEN).double()), leaf(3, 2, 3)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: layer(x.sin())[0].cos(), backend="aot_eager")
    torch.testing.assert_close(compiled(x), layer(x.sin())[0].cos())
    assert layer.engine_used == "compiled"


def test_trace_of_a_state_that_is_changed_in_place():
    class Leaky(Base):
        def forward(self, x, h):
            h *= 0.5
            h += self.linear.bias[:HIDDEN]
            return h

    layer = Recurrent(Leaky())
    with trace(layer) as steps:
        layer(leaf(3, 1, 3))[1].sum().backward()
    bias = layer.cell.linear.bias[0].item()
    assert steps["l0"].grads["h"][:, 0, 0].tolist() == [0.25, 0.5, 1]
    assert steps["l0"].values["h"][:, 0, 0].tolist() == pytest.approx(
        [bias, 1.5 * bias, 1.75 * bias]
    )


def test_copies_and_inference_mode():
    layer, x = Recurrent(TwoProducts(3, HIDDEN).double()), leaf(3, 2, 3)
    with torch.inference_mode():
        expected = layer(x)
    for copy in (layer, deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(copy(x), expected)
        assert_as_loop(copy)
    assert list(layer.state_dict()) == [f"cell.{key}" for key in layer.cell.state_dict()]


def test_half_precision_and_autocast():
    cell, x = TwoProducts(3, HIDDEN), torch.randn(6, 2, 3)
    expected, _ = loop(deepcopy(cell).double(), x.double(), zeros(cell, 2))
    layer = Recurrent(cell, engine="compiled")
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(layer(x)[0].double(), expected, atol=0.02, rtol=0)
    found, _ = layer.half()(x.half())
    assert found.dtype == torch.float16
    torch.testing.assert_close(found.double(), expected, atol=0.01, rtol=0)


def test_trace_names_the_variables_and_gives_the_total_gradients():
    layer, x = Recurrent(Normalised(3, HIDDEN).double()), leaf(5, 2, 3)
    with trace(layer) as steps:
        layer(x)[0][-1].sum().backward()
    states = [zeros(layer.cell, 2)]
    for x_t in x:
        states.append(layer.cell(x_t, states[-1])[1])
    h, c = zip(*states[1:], strict=True)
    totals = torch.stack(torch.autograd.grad(h[-1].sum(), h + c)).chunk(2)
    traced = steps["l0"]
    torch.testing.assert_close(traced.grads, {"h": totals[0], "c": totals[1]})
    torch.testing.assert_close(traced.values["c"], torch.stack(c))
    torch.testing.assert_close(traced.values["f"], traced.values["a_f"].sigmoid())
    assert traced.gates == ("f", "tanh(a_g)", "sigmoid(a_o)")
