"""The raw events of torch's profiler."""

from typing import Any


def allocated_bytes(profiler: Any) -> list[int]:
    """The size of each allocation, or minus that of each release, in the order that they happened.

    The profiler's public tables add these up for each operation, which hides the peak.
    """
    events = profiler.profiler.kineto_results.events()
    in_order = sorted(events, key=lambda event: event.start_ns())
    return [event.nbytes() for event in in_order if event.name() == "[memory]"]
