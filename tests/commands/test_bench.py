"""That the benchmarks run and add up. How fast anything is, no test asks."""

import json
from pathlib import Path

import pytest

from support import idx_files


def test_cells(handgrad):
    words = [
        "bench",
        "--cell",
        "gru",
        "--cell",
        "peephole_lstm",
        "--shape",
        "5,2,3,8",
        "--seconds",
        "0",
    ]
    results = json.loads(handgrad(*words, "--json").out)["cells"]
    every, _, inference = results["timings"][:3]
    assert every["engine"] == "compiled"
    assert every["gflops"] * every["seconds"] * 1e9 == pytest.approx(3 * 2 * 5 * 2 * 3 * 8 * 11)
    assert every["torch_peak_bytes"] > inference["torch_peak_bytes"] > 5 * 2 * 8 * 4
    assert results["summary"][0]["every step"] == pytest.approx(
        every["torch_seconds"] / every["seconds"]
    )
    assert "vs torch.nn" in handgrad(*words).out


@pytest.mark.long
def test_training(handgrad):
    for name, content in idx_files().items():
        Path(name).write_bytes(content)
    outcome = handgrad("bench", "training", "--rounds", "1", "--data-root", ".", "--json")
    assert [row["model"] for row in json.loads(outcome.out)["training"]] == ["mlp", "lenet", "lstm"]


@pytest.mark.long
def test_commands(handgrad):
    outcome = handgrad("bench", "commands", "--rounds", 1, "--scale", 0.005, "--json")
    timings = {timing["what"]: timing for timing in json.loads(outcome.out)["commands"]}
    assert timings["predict, 1,500 rows"]["plain_seconds"] > 0
    assert "report, 500 steps" in timings


@pytest.mark.long
def test_calls(handgrad):
    timings = json.loads(handgrad("bench", "calls", "--json").out)["calls"]
    assert sum(timing["plain_seconds"] is not None for timing in timings) == 10
