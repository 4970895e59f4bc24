"""What has been measured in a run. Diagnosis, pictures and the report need nothing else."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from handgrad.errors import UserError
from handgrad.storage.files import write_text


@dataclass
class Point:
    """A summary of the training steps since the previous point."""

    step: int
    peak: float  # the largest total gradient norm
    clipped_peak: float  # the largest after clipping
    loss: float | None  # the mean, if it is known
    first_non_finite: tuple[int, str] | None = None  # the step, and the parameter's name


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
    """How one late step's gradient travels back through one direction of one recurrent layer."""

    name: str
    gated: bool
    back: list[int]  # distances back from that step; at most a few hundred of them
    norms: dict[str, list[float]]  # for each state, its gradient's norm at each distance
    horizon: int  # how many steps back the gradient keeps 1% of its size
    growth: float  # its largest size, over its size at the loss
    unused: float | None  # how strongly the inputs past the horizon predict the error, in σ
    saturated: dict[str, float]  # for each gate, the share of its values that are saturated
    dead: float | None  # the share of ReLUs that were never on
    plain: bool = False  # whether it is a plain cell in `Recurrent`, whose weights are its own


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
    """A run's records. With a `path`, each is also added to that file as a line of JSON."""

    points: list[Point] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    path: Path | None = None

    def add(self, record: Point | Probe) -> None:
        if isinstance(record, Point):
            self.points.append(record)
        else:
            self.probes.append(record)
        if self.path:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(_line(record))

    @staticmethod
    def resumed(path: Path, step: int) -> "History":
        """Keep the file's records from before `step`. The run is about to repeat the later ones."""
        old = History.read(path) if step > 0 and path.exists() else History()
        points = [point for point in old.points if point.step < step]
        probes = [probe for probe in old.probes if probe.step < step]
        write_text(path, "".join([*map(_line, points), *map(_line, probes)]))
        return History(points, probes, path)

    @staticmethod
    def read(path: Path) -> "History":
        """Read the whole lines. A run that is going, or was killed, may leave half of one."""
        history = History()
        *whole_lines, _ = path.read_bytes().split(b"\n")
        for number, line in enumerate(whole_lines, start=1):
            try:
                history.add(_record(json.loads(line)))
            except (ValueError, TypeError, KeyError) as error:
                raise UserError(f"{path} is damaged at line {number}") from error
        return history


def _record(fields: dict[str, Any]) -> Point | Probe:
    if "layers" not in fields:
        return Point(**fields)
    fields["layers"] = [Layer(**layer) for layer in fields["layers"]]
    fields["through_time"] = [ThroughTime(**record) for record in fields["through_time"]]
    return Probe(**fields)


def _line(record: Point | Probe) -> str:
    return json.dumps(record, default=vars) + "\n"
