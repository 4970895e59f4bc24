"""Planted faults are named, healthy runs are left alone, and each remedy clears its finding.

The thresholds were set on other runs: none of these sizes or seeds was among them.
"""

import pytest

from scenarios import run


def widths(units, layers):
    return f"model.hidden_sizes={[units] * layers}".replace(" ", "")


SIGMOID = "model.activation=sigmoid model.init=xavier"
PIXELS = "model.read=pixels trainer.gradient_clip_val=1"
RNN, GRU, LSTM = (f"model={name} model.hidden_size=" for name in ("rnn", "gru", "lstm"))

SEVERE = [
    ("vanishing", f"{widths(48, 8)} {SIGMOID} optimizer=sgd"),
    ("vanishing", f"{widths(100, 7)} plant=scale:0.25 optimizer=sgd"),
    ("vanishing", f"{GRU}40 data=early45"),
    ("exploding", f"{widths(100, 3)} optimizer=sgd optimizer.lr=3"),
    ("exploding", f"{RNN}70 model.read=pixels model.orthogonal=3.5"),
    ("exploding", f"{widths(40, 24)} model.residual=true"),
    ("non_finite", f"{widths(80, 9)} model.init=normal optimizer=sgd"),
    ("non_finite", f"{RNN}30 model.read=pixels model.nonlinearity=relu model.orthogonal=8"),
    ("dead_units", f"{widths(48, 4)} optimizer.lr=0.2"),
    ("saturated", f"{widths(100, 4)} model.activation=tanh optimizer.lr=0.08"),
    ("symmetric", f"{widths(40, 3)} model.init=zeros model.activation=tanh"),
    ("symmetric", "model=lenet model.channels=[4,8] model.init=zeros steps=200"),
]
MILD = [  # these still learn a good deal
    ("vanishing", f"{widths(48, 5)} {SIGMOID}"),
    ("vanishing", f"{widths(24, 7)} {SIGMOID} steps=1000"),
    ("exploding", f"{widths(100, 2)} model.init=normal"),
    ("exploding", f"{widths(48, 4)} plant=scale:4"),
    ("exploding", f"{widths(48, 12)} model.residual=true"),
    ("exploding", f"{RNN}80 model.orthogonal=4"),
    ("exploding", "model=lenet model.channels=[4,8] model.init=normal steps=300"),
    ("dead_units", f"{widths(24, 3)} plant=off:0.85"),
    ("dead_units", f"{widths(80, 3)} optimizer.lr=0.07"),
    ("saturated", f"{widths(48, 2)} model.activation=tanh plant=scale:4"),
    ("saturated", f"{widths(120, 2)} model.activation=sigmoid model.init=normal"),
    ("saturated", f"{RNN}36 optimizer.lr=0.08"),
    ("symmetric", f"{widths(48, 1)} model.activation=tanh plant=twins:4"),
]
HEALTHY = [
    widths(100, 1),
    f"{widths(100, 3)} steps=3000",  # long converged
    f"{widths(200, 2)} optimizer=sgd steps=2000",
    f"{widths(48, 6)} model.activation=elu optimizer.lr=0.01",
    f"{widths(80, 5)} model.activation=leaky_relu model.dropout=0.1",
    f"{widths(48, 3)} model.activation=tanh model.init=xavier optimizer.lr=0.01 steps=2500",
    f"{widths(100, 2)} {SIGMOID} optimizer.lr=0.01",
    f"{widths(48, 8)} {SIGMOID} model.batch_norm=true",
    f"{widths(24, 5)} optimizer.lr=0.01",
    f"{widths(48, 30)} model.residual=true model.batch_norm=true",
    f"{widths(24, 50)} model.residual=true model.batch_norm=true optimizer.lr=0.01",
    f"{widths(40, 16)} model.residual=true model.batch_norm=true model.activation=tanh",
    "model=lenet model.channels=[8,12] model.kernel_size=3 steps=300",
    "model=lenet model.channels=[4,8] model.batch_norm=true model.pooling=average steps=300",
    f"{LSTM}80 optimizer.lr=0.01 steps=2000",
    f"{GRU}36 model.num_layers=3 model.bidirectional=true",
    f"{RNN}100 model.num_layers=2",
    f"{LSTM}70 {PIXELS} model.chrono=true optimizer.lr=0.01",
    f"{RNN}70 {PIXELS} model.orthogonal=1",
    f"{RNN}24 data=recent200",  # short memories on long sequences
    f"{GRU}30 data=recent120 optimizer.lr=0.01",
    f"{LSTM}20 data=recent300 model.num_layers=2",
    f"{LSTM}36 data=noisy150",
    f"{RNN}30 data=noisy100 model.nonlinearity=relu",
]


def cases(*groups):
    """A few of each run in `make test`."""
    return [
        pytest.param(case, 100 + place, marks=[pytest.mark.long] if place % 6 else [], id=str(case))
        for group in groups
        for place, case in enumerate(group)
    ]


@pytest.mark.parametrize(("case", "seed"), cases(SEVERE, MILD))
def test_fault(case, seed):
    kind, words = case[0], [*case[1].split(), f"seed={seed}"]
    ill = run(words)
    assert kind in [finding.kind for finding in ill.findings], ill.findings
    cured = run([*words, *ill.findings[0].overrides])
    assert cured.findings == []
    assert cured.accuracy > ill.accuracy + 0.01
    assert (ill.accuracy > 0.5) == (case in MILD)


@pytest.mark.parametrize(("words", "seed"), cases(HEALTHY))
def test_healthy(words, seed):
    result = run([*words.split(), f"seed={seed}"])
    assert result.findings == []
    assert result.accuracy > (0.7 if "noisy" in words else 0.85)
