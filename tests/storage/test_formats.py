"""Run folders of each released format still open, whole. Never write those folders again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from handgrad.storage.trained import load
from samples import VERSE, plants, reviews, running_signs, tides

RUNS = sorted(Path(__file__).parent.glob("format_*/*/"))


def write_data():
    plants().to_csv("plants.csv", index=False)
    reviews(60).to_csv("reviews.csv", index=False)
    tides(100).to_csv("tides.csv", index=False)
    np.savez("signs.npz", **running_signs(30))
    np.savez(
        "images.npz",
        x=(np.arange(20 * 64).reshape(20, 1, 8, 8) % 251).astype("u1"),
        y=np.arange(20) % 2,
    )
    Path("verse.txt").write_text(VERSE[:600])


def answers(run):
    trained = load(run)
    if trained.config["data"]["name"] == "text":
        return {"sample": [trained.sample("one", 20, temperature=0)]}
    return trained.predict(trained.config["data"]["path"]).head(4).to_dict("list")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stored", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_it_answers_scores_and_resumes(handgrad, stored):
    write_data()
    shutil.copytree(stored, "run")
    # After one epoch, the last checkpoint is also the best.
    shutil.copy("run/checkpoints/last.ckpt", "run/checkpoints/best.ckpt")
    then = json.loads(Path("run/answers.json").read_text())
    pd.testing.assert_frame_equal(pd.DataFrame(answers("run")), pd.DataFrame(then), rtol=1e-4)
    scores, metrics = (
        handgrad("evaluate", "run", "--json"),
        json.loads(Path("run/metrics.json").read_text()),
    )
    assert json.loads(scores.out)["test/loss"] == pytest.approx(metrics["test/loss"], rel=1e-4)
    assert "Going on from step" in handgrad("resume", "run", "trainer.max_epochs=2").out
    assert json.loads(Path("run/metrics.json").read_text())["train/epochs"] == 2
    assert not handgrad("report", "run").failed


def test_a_run_whose_file_format_1_misread_says_what_changed_and_still_predicts(handgrad):
    write_data()
    shutil.copytree(Path(__file__).parent / "format_1/table", "run")
    shutil.copy("run/checkpoints/last.ckpt", "run/checkpoints/best.ckpt")
    plants().assign(soil=["Bb", "bb"] * 60).to_csv("plants.csv", index=False)
    for words in (["evaluate", "run"], ["resume", "run", "trainer.max_epochs=2"]):
        refusal = handgrad(*words).err
        assert "now include 'Bb', 'bb'" in refusal
        assert "train again" in refusal
    assert not handgrad("predict", "run", "plants.csv").failed
