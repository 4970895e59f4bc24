"""The code and commands that the manual shows run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import samples
from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_python(page):
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    result = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def marked(page):
    """Commands train models, which is slow."""
    return pytest.param(page, id=page.name, marks=[pytest.mark.long] * bool(blocks(page, "sh")))


@pytest.mark.parametrize(
    "page", [marked(p) for p in PAGES if blocks(p, "sh") or blocks(p, "python")]
)
def test_page(handgrad, page):
    """Its commands in their order, and then its code, beside the files that the manual names."""
    samples.plants().to_csv("plants.csv", index=False)
    samples.tides().to_csv("tides.csv", index=False)
    samples.pictures("photos")
    np.savez("signs.npz", **samples.running_signs())
    Path("book.txt").write_text(samples.VERSE)
    for name, text in re.findall(
        r"^```\w+\n# (mine/\S+)\n(.*?)^```", page.read_text(), re.M | re.S
    ):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    for command in (line for block in blocks(page, "sh") for line in block.splitlines()):
        outcome = handgrad(*shlex.split(command, comments=True)[1:])
        assert not outcome.failed, f"{command}: {outcome.err}"
    run_python(page)


def test_the_documented_cell_passes_compare(handgrad):
    (code,) = [
        code for code in blocks(ROOT / "docs/extending.md", "python") if "Equations(" in code
    ]
    Path("coupled.py").write_text(code)
    outcome = handgrad("compare", "coupled:CoupledLSTM", "--bidirectional", "--packed")
    assert not outcome.failed, outcome.err
    assert "compiled" in outcome.out


def test_the_readme_quotes_the_lstm():
    source = (ROOT / "models/recurrent/lstm.py").read_text()
    (quote,) = re.findall(
        r"^i = sigmoid.*?(?=^```)", PAGES[0].read_text(), re.MULTILINE | re.DOTALL
    )
    assert all(line in source for line in quote.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
        assert (page.parent / target).exists()
