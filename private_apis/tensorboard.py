"""The private names of TensorBoard, and of torch's writer for it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


def write_scalars(writer: "SummaryWriter", values: Mapping[str, float], step: int) -> None:
    """Write all the values as one event.

    The public `add_scalar` writes an event for each value, which slows training down when a model
    has many parameters. The public `add_scalars` makes a new run folder for each tag.
    """
    from tensorboard.compat.proto.summary_pb2 import Summary

    entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
    writer._get_file_writer().add_summary(Summary(value=entries), step)


def read_scalars(folder: Path) -> dict[str, tuple[list[int], list[float]]]:
    """The steps and the values of every scalar in a folder's event files, by tag.

    TensorBoard has no public reader for its own files, so this uses the one in its server.
    """
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    # A size of 0 keeps every point. By default the reader keeps a random sample.
    accumulator = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    curves = {}
    for tag in accumulator.Tags()["scalars"]:
        events = accumulator.Scalars(tag)
        curves[tag] = [event.step for event in events], [event.value for event in events]
    return curves
