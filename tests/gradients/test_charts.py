"""One entry in the list of charts reaches both TensorBoard and the report."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from handgrad.gradients.board import Board
from handgrad.gradients.charts import CHARTS, Chart, Question, Section
from handgrad.pages.report import render
from handgrad.pages.runs import read_runs


def test_a_new_chart_reaches_both():
    CHARTS.append(Chart("A new chart", "^new/", Question.STEPS, Section.HEALTH))
    try:
        with SummaryWriter("run") as writer:
            board = Board(writer)
            board.scalars({"new/value": 1.0}, step=0)
            board.layout()
        page = render(read_runs([Path("run")]))
    finally:
        CHARTS.pop()
    (events,) = Path("run").iterdir()
    assert b"A new chart" in events.read_bytes()
    assert page.index("<h2>Health</h2>") < page.index('alt="A new chart"')
    # A chart for which the run has no tag is left out of both.
    assert b"dead ReLUs" not in events.read_bytes()
    assert "dead ReLUs" not in page
