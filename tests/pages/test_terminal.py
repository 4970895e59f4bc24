import pytest

from handgrad.pages.terminal import table_lines


def test_text_is_aligned_left_and_numbers_right():
    rows = [["数字", "1", ""], ["a", "1,000,000", "0.5"]]
    assert table_lines(["", "count", "share"], rows) == [
        "          count  share",
        "----  ---------  -----",
        "数字          1",
        "a     1,000,000    0.5",
    ]


@pytest.mark.parametrize("terminal", ["dumb", "xterm-256color"])
@pytest.mark.parametrize(
    "text",
    ["[bold]a[/b] :smile: 'b' 12 https://c", "a long cell " * 500 + "."],
    ids=["markup", "long"],
)
def test_cells_are_never_styled_wrapped_or_cut(monkeypatch, terminal, text):
    monkeypatch.setenv("TERM", terminal)
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert table_lines([text], [[text]]) == [text, "-" * len(text), text]
