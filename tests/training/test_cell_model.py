"""`model=cell`, from the command line to a stored run."""

import csv
import json
import sys
from pathlib import Path

import pytest
import torch
from test_resume import ALWAYS, crash
from torch import nn

import samples
from device_checks import DATA, few_pictures, sample_files  # noqa: F401
from handgrad.errors import UserError
from handgrad.models import Recurrent
from handgrad.models.building import build_model
from handgrad.models.cells import CELLS
from handgrad.models.data_shape import DataShape
from handgrad.models.learned_start import LearnedStart
from handgrad.storage.trained import load
from processes import assert_identical, checkpoint

SOURCE = """
from pathlib import Path
from typing import NamedTuple
import torch
from torch import nn

Path("imported").touch()

class State(NamedTuple):
    mask: torch.Tensor
    memory: torch.Tensor

class Leaky(nn.Module):
    def __init__(self, inputs, units, rate=0.5):
        super().__init__()
        self.units, self.rate = units, rate
        self.write, self.read = nn.Linear(inputs + units, units), nn.Linear(units, 3)

    def init_state(self, x):
        return State(x.new_ones(len(x), self.units), x.new_zeros(len(x), self.units))

    def forward(self, x, state):
        new = torch.tanh(self.write(torch.cat([x, state.mask * state.memory], 1)))
        memory = state.memory + self.rate * (new - state.memory)
        return self.read(memory), State(state.mask, memory)

class Mixing(Leaky):
    def forward(self, x, state):
        return super().forward(x, State(state.mask, state.memory - state.memory.mean(0)))

class Dividing(Leaky):
    def forward(self, x, state):
        return super().forward(x, State(state.mask, state.memory / state.memory))

class Square(Leaky):
    def forward(self, x, state):
        output, state = super().forward(x, state)
        return output[:, None] * output[:, :, None], state
"""
FILE = "my cells/leaky.py"
SMALL = ["model=cell", "model.hidden_size=4", "gradients.probes=1"]
OWN = [*SMALL, f"model.cell={FILE}:Leaky"]
LOOP = "model.engine=autograd"
TRUST = ["--trust", FILE]


@pytest.fixture(autouse=True)
def _own_cell():
    Path(FILE).parent.mkdir()
    Path(FILE).write_text(SOURCE)


def model_for(data_shape, **settings):
    usual = {"name": "cell", "cell": f"{FILE}:Leaky", "hidden_size": 4, "engine": "autograd"}
    return build_model(usual | settings, data_shape, seed=0).double()


def outputs_by_loop(cell, x):
    state, outputs = cell.init_state(x[:1]), []
    for x_t in x:
        output, state = cell(x_t[None], state)
        outputs.append(output)
    return torch.cat(outputs)


@pytest.mark.parametrize("lengths", [None, [2, 5, 1]])
@pytest.mark.parametrize("every_step", [False, True])
def test_the_answer_comes_from_each_sequences_own_last_output(lengths, every_step):
    data_shape = DataShape((6, 2), 7, padded=bool(lengths), every_step=every_step)
    model = model_for(data_shape, num_layers=2, bidirectional=True, arguments={"rate": 0.3})
    x, cells = torch.randn(3, 6, 2).double(), model.recurrent.cells
    found = model(x, torch.tensor(lengths)) if lengths else model(x)
    assert [cell.rate for cell in cells] == [0.3] * 4
    for answer, h, length in zip(found, x, lengths or [6] * 3, strict=True):
        h = h[:length]
        for one, other in (cells[:2], cells[2:]):
            forwards, backwards = outputs_by_loop(one, h), outputs_by_loop(other, h.flip(0))
            h = torch.cat([forwards, backwards.flip(0)], dim=1)
        if every_step:
            torch.testing.assert_close(answer[:length], model.output(h))
        else:
            torch.testing.assert_close(
                answer, model.output(torch.cat([forwards, backwards], 1)[-1])
            )


def test_a_learned_first_state_replaces_the_zeros_and_not_the_mask():
    layer = model_for(DataShape((6, 2), 7), initial_state="learned").recurrent
    (learned,) = layer.cell.initial.values()
    nn.init.normal_(learned)
    x, cell = torch.randn(3, 6, 2).double(), layer.cell.cell
    given = cell.init_state(x)._replace(memory=learned.expand(3, -1))
    found, right = layer(x)[0], Recurrent(cell, True, "autograd")(x, given)[0]
    torch.testing.assert_close(found, right)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), learned) for y in (found, right)))


def test_a_first_state_that_the_cell_makes_from_none_is_learned_only_if_it_is_zeros():
    class Filling(nn.RNNCell):
        def forward(self, x, h=None):
            return super().forward(x, torch.full((len(x), 4), self.start) if h is None else h)

    cell, x = Filling(2, 4), torch.randn(3, 2)
    cell.start = 0.0
    assert LearnedStart(cell, x).init_state(x).requires_grad
    cell.start = 1.0
    with pytest.raises(UserError, match="first state of zeros"):
        LearnedStart(cell, x)


@pytest.mark.parametrize("data", DATA)
def test_every_kind_of_data(train, handgrad, data):
    stored = train(*OWN, LOOP, *DATA[data].split())
    scores = json.loads(handgrad("evaluate", "run", "--json", *TRUST).out)
    assert scores["test/loss"] == pytest.approx(stored["test/loss"])
    assert '"memory": [' in Path("run/gradients.jsonl").read_text()


def test_a_stored_run(train, handgrad):
    train(*OWN, *DATA["sentences"].split(), "model.arguments.rate=0.25", "model.num_layers=2")
    assert json.loads(Path("run/run.json").read_text())["engine"] == "compiled"
    assert Path("run/source/leaky.py").read_text() == SOURCE
    assert load("run", trust=FILE).model.recurrent.cells[1].rate == 0.25

    del sys.modules["leaky"]
    Path("imported").unlink()
    commands = [["evaluate"], ["export", "--no-onnx"], ["predict", "reviews.csv"], ["resume"]]
    for command, *words in commands:
        assert "--trust leaky" in handgrad(command, "run", *words).err
    assert not Path("imported").exists()
    for command, *words in commands:
        assert not handgrad(command, "run", *words, *TRUST).failed
    assert "add --no-onnx" in handgrad("export", "run", *TRUST).err

    Path(FILE).write_text(SOURCE.replace("tanh", "sin"))
    for command, *words in commands:
        outcome = handgrad(command, "run", *words, *TRUST)
        assert "leaky.py has changed" in outcome.err
        assert "--trust run/source/leaky.py" in outcome.err
    assert not handgrad("evaluate", "run", "--trust", "run/source/leaky.py").failed


def test_a_carried_named_tuple_is_resumed_within_an_epoch(train, handgrad, monkeypatch):
    words = [*OWN, LOOP, *DATA["text"].split(), "model.dropout=0.1", "gradients=none", ALWAYS]
    train(*words, folder="whole")
    crash(monkeypatch, train, words, at=3)
    assert 0 < checkpoint("run")["global_step"] < checkpoint("whole")["global_step"]
    assert not handgrad("resume", "run", *TRUST).failed
    assert_identical("run", "whole")
    assert len(load("run", trust=FILE).sample(samples.VERSE[:3], length=9)) == 12


def test_a_run_says_once_why_its_cell_is_not_compiled(handgrad):
    words = [*SMALL, *DATA["series"].split(), "trainer=cpu", "trainer.max_epochs=2"]
    out = handgrad("train", *words, f"model.cell={FILE}:Mixing").out
    (line,) = [line for line in out.splitlines() if "not compiled" in line]
    assert "leaky.py:" in line
    assert "with engine autograd" in out
    assert "not compiled" not in handgrad("train", *words, "model.cell=min_gru").out


def test_a_compiled_cell_that_diverges_is_named(handgrad):
    words = [*SMALL, f"model.cell={FILE}:Dividing", "model.engine=compiled", "trainer=cpu"]
    error = handgrad("train", *words).err
    assert "starting in model.recurrent;" in error
    assert "division by zero" in error


def test_a_sweep_over_two_files_of_one_name(handgrad):
    Path("leaky.py").write_text(SOURCE.replace("Linear(units, 3)", "Linear(units, 5)"))
    cells = f"model.cell={FILE}:Leaky,leaky.py:Leaky"
    words = [*SMALL, LOOP, *DATA["table"].split(), "trainer.max_epochs=1", "run_dir=sweep"]
    outcome = handgrad("train", "-m", cells, "model.arguments.rate=0.1,0.9", "trainer=cpu", *words)
    assert not outcome.failed, outcome.err
    assert len(list(csv.DictReader(Path("sweep/results.csv").read_text().splitlines()))) == 4
    assert len({copy.read_text() for copy in Path("sweep").glob("*/source/leaky.py")}) == 2


def test_describe_shows_the_layer_once(handgrad):
    out = handgrad("describe", *OWN, LOOP, "model.read=pixels").out
    (line,) = [line for line in out.splitlines() if line.startswith("recurrent")]
    assert line.split() == ["recurrent", "Recurrent", "64×3", str(6 * 4 + 5 * 3)]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("model.cell=lemm", "'lem'"),
        ("model.cell=absent/leaky.py:Leaky", "no such Python file"),
        (f"model.cell={FILE}", "FILE.py:CLASS"),
        (f"model.cell={FILE}:Absent", "Absent"),
        (f"model.cell={FILE}:Square", "gives (3, 3, 3)"),
        ("model.arguments.speed=1", "unexpected keyword argument 'speed'"),
        ("model.orthogonal=1", "has no model.orthogonal"),
        ("+model.chrono=true", "has no model.chrono"),
        ("model.engine=manual", "engine for a plain cell"),
        ("model.hidden_size=0", "hidden_size"),
        ("model.hidden_size=100000", "parameters"),
        ("model.initial_state=random", "initial state"),
    ],
)
def test_a_mistake_gets_one_line(handgrad, word, message):
    outcome = handgrad("train", *OWN, word)
    assert outcome.failed
    assert message in outcome.err
    assert len(outcome.err.splitlines()) == 1
    assert not Path("outputs").exists()


def test_the_memory_estimate_counts_every_step(handgrad, monkeypatch):
    monkeypatch.setattr("handgrad.training.capacity._memory", lambda _: 10**7)
    words = ["model=cell", "model.cell=min_gru", "model.read=pixels", "data.batch_size=1000"]
    assert "training needs at least" in handgrad("train", "trainer=cpu", *words).err


@pytest.mark.long
@pytest.mark.parametrize("start", ["zero", "learned"])
@pytest.mark.parametrize("name", CELLS)
def test_a_healthy_cell_has_no_findings(train, name, start):
    words = [f"model.cell={name}", "model.engine=compiled", f"model.initial_state={start}"]
    assert train("model=cell", *words, "trainer.max_epochs=10")["val/acc"] > 0.85
    assert json.loads(Path("run/diagnosis.json").read_text()) == []


def test_a_short_memory_is_found_where_the_task_needs_a_long_one(train):
    train("model=cell", "model.cell=min_gru", "model.read=pixels", "trainer.max_epochs=5")
    (finding,) = json.loads(Path("run/diagnosis.json").read_text())
    assert (finding["kind"], finding["where"]) == ("vanishing", "model.recurrent.l0")
    assert finding["overrides"] == []
