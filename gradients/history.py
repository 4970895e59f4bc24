"""What has been measured in a run. Diagnosis, pictures and the report need nothing else."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from handgrad.errors import UserError
from handgrad.storage.files import write_text


@dataclass
class Point:
    """The steps since the point before."""

    step: int
    peak: float  # the largest total gradient norm
    clipped_peak: float  # the largest after clipping
    loss: float | None  # the mean, if it is known
    first_non_finite: tuple[int, str] | None = None  # a step, and where


@dataclass
class Layer:
    """A layer with weights, or an activation, in one forward and backward pass."""

    name: str
    kind: str
    mean: float
    std: float
    delta: float | None = None  # ‖δ‖, for a layer with weights
    gain: float | None = None  # its weights' root mean square, times √fan_in
    identical: float | None = None  # the share of its units that repeat another's weights
    dead: float | None = None  # the share of ReLUs that no example switched on
    saturated: float | None = None  # the share of sigmoid or tanh values where f′ is nearly 0


@dataclass
class ThroughTime:
    """One direction of one recurrent layer: the gradient of one late step's loss, going back."""

    name: str
    gated: bool
    back: list[int]  # how many steps before that loss; at most a few hundred of them
    norms: dict[str, list[float]]  # for each state, its gradient's norm there
    horizon: int  # how many steps back the gradient keeps 1% of its size
    growth: float  # its largest size, over its size at the loss
    unused: float | None  # how strongly the inputs past the horizon predict the error, in σ
    saturated: dict[str, float]  # by gate
    dead: float | None


@dataclass
class Probe:
    """A close look at one step."""

    step: int
    lr: float  # the optimizer's full learning rate
    gradients: dict[str, float]  # each weight matrix's gradient: its root mean square
    layers: list[Layer]  # in the order that they ran
    through_time: list[ThroughTime]


@dataclass
class History:
    """With a `path`, each record is also added to that file as a line of JSON."""

    points: list[Point] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    path: Path | None = None

    def add(self, record: Point | Probe) -> None:
        records: list[Any] = self.points if isinstance(record, Point) else self.probes
        records.append(record)
        if self.path:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(_line(record))

    @staticmethod
    def resumed(path: Path, step: int) -> "History":
        """What the file has from before `step`. Whatever came later is being done again."""
        old = History.read(path) if step and path.exists() else History()
        points = [point for point in old.points if point.step < step]
        probes = [probe for probe in old.probes if probe.step < step]
        write_text(path, "".join([*map(_line, points), *map(_line, probes)]))
        return History(points, probes, path)

    @staticmethod
    def read(path: Path) -> "History":
        """A run that is still going, or was killed, may have left its last line unfinished."""
        history = History()
        for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], start=1):
            try:
                record = json.loads(line)
                if "layers" in record:
                    record["layers"] = [Layer(**layer) for layer in record["layers"]]
                    record["through_time"] = [ThroughTime(**t) for t in record["through_time"]]
                history.add(Probe(**record) if "layers" in record else Point(**record))
            except (ValueError, TypeError, KeyError) as error:
                raise UserError(f"{path} is damaged at line {number}") from error
        return history


def _line(record: Point | Probe) -> str:
    return json.dumps(record, default=vars) + "\n"
