"""The charts of logged scalars, for TensorBoard's Custom Scalars tab and for the report.

To add a chart, add it to `CHARTS`. Both show their charts in this order, and leave out any for
which a run has no tag. A picture that is drawn from the history goes in `plots.pictures` instead.
"""

import re
from dataclasses import dataclass
from enum import StrEnum


class Question(StrEnum):
    """The headings of TensorBoard's Custom Scalars tab."""

    LEARNING = "1. Is it learning?"
    UNITS = "2. Are the units alive?"
    STEPS = "3. How large are the steps?"


class Section(StrEnum):
    """The headings of the report, in order."""

    LEARNING = "Learning"
    THROUGH_TIME = "Through time"
    THROUGH_DEPTH = "Through depth"
    HEALTH = "Health"


@dataclass(frozen=True)
class Chart:
    """One curve for each tag that matches the regular expression `tags`."""

    title: str
    tags: str
    question: Question | None  # None leaves it out of TensorBoard
    section: Section | None  # None leaves it out of the report
    log: bool = False  # whether the report's vertical axis is logarithmic

    def draws(self, tag: str) -> bool:
        return re.match(self.tags, tag) is not None


CHARTS = [
    # TensorBoard draws the two losses together. The report keeps them apart, to compare runs.
    Chart("Loss", "^(train|val)[/_]loss", Question.LEARNING, section=None),
    Chart("Training loss", "^train[/_]loss", question=None, section=Section.LEARNING, log=True),
    Chart("Validation loss", "^val[/_]loss", question=None, section=Section.LEARNING, log=True),
    Chart("Validation score", "^val[/_](?!loss)", question=None, section=Section.LEARNING),
    Chart(
        "Gradient norm: the peak between points",
        "^grad_norm/total",
        Question.LEARNING,
        Section.LEARNING,
        log=True,
    ),
    Chart(
        "log₁₀ of δ at the first layer over δ at the last",
        "^through_depth/log10_ratio",
        Question.LEARNING,
        Section.HEALTH,
    ),
    Chart(
        "Memory horizon in steps",
        "^through_time/.*/horizon",
        Question.LEARNING,
        Section.THROUGH_TIME,
    ),
    Chart("Share of dead ReLUs", "^dead_share/", Question.UNITS, Section.HEALTH),
    Chart(
        "Share of saturated values",
        "^saturated_share/|^gates/.*/saturated/",
        Question.UNITS,
        Section.HEALTH,
    ),
    Chart("Update over weight", "^update_ratio/.*weight", Question.STEPS, Section.HEALTH, log=True),
    Chart("Share of steps clipped", "^clipping/share", Question.STEPS, Section.HEALTH),
    Chart(
        "Spectral radius of the recurrent weights",
        "^gates/.*/spectral_radius/",
        Question.STEPS,
        Section.HEALTH,
    ),
]
