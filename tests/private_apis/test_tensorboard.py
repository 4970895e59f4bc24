"""The private ways to write and read event files agree with the public `add_scalar`."""

from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from handgrad.private_apis.tensorboard import read_scalars, write_scalars


def test_one_event_reads_back_like_separate_scalars():
    values = {"a/b": 0.5, "c": -2.0}
    with SummaryWriter("together") as together, SummaryWriter("apart") as apart:
        write_scalars(together, values, step=7)
        for tag, value in values.items():
            apart.add_scalar(tag, value, 7)
    assert read_scalars(Path("together")) == {"a/b": ([7], [0.5]), "c": ([7], [-2.0])}
    assert read_scalars(Path("apart")) == read_scalars(Path("together"))


def test_a_closed_writer_opens_again():
    writer = SummaryWriter("run")
    writer.close()
    write_scalars(writer, {"a": 1.0}, step=0)
    writer.close()
    assert read_scalars(Path("run")) == {"a": ([0], [1.0])}


def test_every_point_is_read():
    """By default the reader would keep only 10,000 of them."""
    steps = list(range(10_001))
    with SummaryWriter("run", max_queue=len(steps)) as writer:
        for step in steps:
            write_scalars(writer, {"a": step}, step)
    assert read_scalars(Path("run")) == {"a": (steps, steps)}
