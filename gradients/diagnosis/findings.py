"""What a rule reports: a finding, and the remedy that it suggests."""

from dataclasses import dataclass, replace
from textwrap import wrap

CLIP = "trainer.gradient_clip_val=1"


@dataclass
class Finding:
    """One thing that is wrong with a run. `diagnosis.json` stores these fields."""

    kind: str  # docs/gradients.md lists the kinds
    where: str
    step: int  # the first step at which it shows
    evidence: str
    remedy: str
    overrides: list[str]  # the remedy, as arguments for `handgrad train`

    def __str__(self) -> str:
        heading = f"* {self.kind} in {self.where}, from step {self.step}"
        return "\n  ".join([heading, *wrap(self.evidence, 76), f"Try: {self.remedy}"])


@dataclass
class Remedy:
    """What to try, in words and as arguments for `handgrad train`."""

    advice: str
    overrides: list[str]

    def __str__(self) -> str:
        if not self.overrides:  # no setting reaches inside a plain cell
            return self.advice
        return f"{self.advice} ({' '.join(self.overrides)})"


def finding(kind: str, where: str, step: int, evidence: str, remedy: Remedy) -> Finding:
    return Finding(kind, where, step, evidence, str(remedy), remedy.overrides)


def lower_rate(lr: float) -> str:
    """The override that divides the learning rate by ten."""
    return f"optimizer.lr={lr / 10:.2g}"


def smaller_steps(lr: float) -> Remedy:
    return Remedy("lower the learning rate and clip the gradient", [lower_rate(lr), CLIP])


def with_one_remedy(findings: list[Finding]) -> list[Finding]:
    """Sort the findings by step, and give the later ones the remedy of the earliest.

    One fault often causes others, so mending the earliest may clear them all.
    """
    if not findings:
        return []
    first, *later = sorted(findings, key=lambda found: found.step)
    remedy = Remedy(f"first mend the {first.kind} finding", first.overrides)
    later = [replace(found, remedy=str(remedy), overrides=remedy.overrides) for found in later]
    return [first, *later]
