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
    ("vanishing", f"{widths(56, 9)} {SIGMOID} optimizer=sgd"),
    ("vanishing", f"{widths(72, 5)} plant=scale:0.15 optimizer=sgd"),
    ("vanishing", f"{GRU}28 data=early50"),
    ("vanishing", f"{RNN}56 data=early40"),
    ("exploding", f"{widths(72, 3)} optimizer=sgd optimizer.lr=4"),
    ("exploding", f"{RNN}56 model.read=pixels model.orthogonal=4"),
    ("exploding", f"{widths(36, 28)} model.residual=true"),
    ("non_finite", f"{widths(90, 8)} model.init=normal optimizer=sgd"),
    ("non_finite", f"{RNN}44 model.read=pixels model.nonlinearity=relu model.orthogonal=9"),
    ("dead_units", f"{widths(56, 4)} optimizer.lr=0.25"),
    ("saturated", f"{widths(90, 4)} model.activation=tanh optimizer.lr=0.09"),
    ("symmetric", f"{widths(28, 2)} model.init=zeros model.activation=elu"),
    ("symmetric", "model=lenet model.channels=[5,10] model.init=zeros steps=200"),
]
MILD = [  # these still learn a good deal
    ("vanishing", f"{widths(56, 5)} {SIGMOID}"),
    ("vanishing", f"{widths(44, 3)} {SIGMOID} optimizer=sgd"),
    ("vanishing", f"{RNN}56 model.read=pixels"),
    ("exploding", f"{widths(140, 2)} model.init=normal"),
    ("exploding", f"{widths(56, 5)} plant=scale:3"),
    ("exploding", f"{widths(56, 13)} model.residual=true"),
    ("exploding", f"{RNN}90 model.orthogonal=3.6"),
    ("exploding", "model=lenet model.channels=[5,10] model.init=normal steps=300"),
    ("dead_units", f"{widths(28, 3)} plant=off:0.88"),
    ("dead_units", f"{widths(90, 3)} optimizer.lr=0.06"),
    ("saturated", f"{widths(56, 3)} model.activation=tanh plant=scale:3.5"),
    ("saturated", f"{widths(150, 2)} model.activation=sigmoid model.init=normal"),
    ("saturated", f"{RNN}28 optimizer.lr=0.09"),
    ("symmetric", f"{widths(60, 1)} model.activation=tanh plant=twins:5"),
]
HEALTHY = [
    widths(150, 1),
    f"{widths(90, 4)} steps=3000",  # long converged
    f"{widths(160, 3)} optimizer=sgd steps=2000",
    f"{widths(56, 7)} model.activation=elu optimizer.lr=0.01",
    f"{widths(72, 4)} model.activation=leaky_relu model.dropout=0.2",
    f"{widths(56, 5)} model.activation=tanh model.init=xavier optimizer.lr=0.01 steps=2500",
    f"{widths(140, 2)} {SIGMOID} optimizer.lr=0.01",
    f"{widths(56, 7)} {SIGMOID} model.batch_norm=true",
    f"{widths(28, 6)} optimizer.lr=0.01",
    f"{widths(56, 36)} model.residual=true model.batch_norm=true",
    f"{widths(28, 64)} model.residual=true model.batch_norm=true optimizer.lr=0.01",
    f"{widths(72, 18)} model.residual=true model.batch_norm=true model.activation=elu",
    "model=lenet model.channels=[10,20] model.kernel_size=7 steps=300",
    "model=lenet model.channels=[5,10,20] model.kernel_size=3 model.batch_norm=true steps=300",
    f"{LSTM}90 optimizer.lr=0.01 steps=2000",
    f"{GRU}28 model.num_layers=4 model.bidirectional=true",
    f"{RNN}120 model.num_layers=3",
    f"{LSTM}56 {PIXELS} model.chrono=true optimizer.lr=0.01",
    f"{RNN}90 {PIXELS} model.orthogonal=1",
    f"{RNN}28 data=recent250",  # short memories on long sequences
    f"{GRU}44 data=recent100 optimizer.lr=0.01",
    f"{LSTM}28 data=recent400 model.bidirectional=true",
    f"{LSTM}44 data=noisy180",
    f"{RNN}22 data=noisy130 model.nonlinearity=relu",
]


def cases(*groups):
    """Each case with a seed. `make test` runs every sixth case of each group."""
    params = []
    for group in groups:
        for place, case in enumerate(group):
            marks = [] if place % 6 == 0 else [pytest.mark.long]
            params.append(pytest.param(case, 200 + place, marks=marks, id=str(case)))
    return params


@pytest.mark.parametrize(("case", "seed"), cases(SEVERE, MILD))
def test_fault(case, seed):
    kind, words = case[0], [*case[1].split(), f"seed={seed}"]
    ill = run(words)
    assert kind in [finding.kind for finding in ill.findings], ill.findings
    words += ill.findings[0].overrides
    cured = run(words)
    assert not {found.kind for found in cured.findings} & {found.kind for found in ill.findings}
    if cured.findings:  # a plain RNN that no longer explodes can still forget
        assert "model=rnn" in words
        cured = run([*words, *cured.findings[0].overrides])
    assert cured.findings == []
    assert cured.accuracy > ill.accuracy + 0.01
    assert (ill.accuracy > 0.5) == (case in MILD)


@pytest.mark.parametrize(("words", "seed"), cases(HEALTHY))
def test_healthy(words, seed):
    result = run([*words.split(), f"seed={seed}"])
    assert result.findings == []
    assert result.accuracy > (0.7 if "noisy" in words else 0.85)
