"""The code and commands that the manual shows run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


COMMANDS = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python(page):
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    result = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.long
@pytest.mark.parametrize("command", COMMANDS)
def test_command(handgrad, command):
    for part in command.split(" && "):
        outcome = handgrad(*shlex.split(part, comments=True)[1:])
        assert not outcome.failed, outcome.err


def test_the_documented_cell_passes_compare(handgrad):
    Path("coupled.py").write_text(blocks(ROOT / "docs/extending.md", "python")[0])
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
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()
