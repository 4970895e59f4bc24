"""Running code without using up any of training's random numbers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def random_state_kept(devices: Iterable[torch.device]) -> Iterator[None]:
    """After the block, the CPU's and these devices' generators are where they were before it.

    `torch.random.fork_rng` sets a GPU's state even if nothing drew from it. Setting it makes cuDNN
    seed its dropout afresh, which changes the rest of the run.
    """
    gpus = [device for device in devices if device.type != "cpu"]
    states = [torch.get_device_module(gpu).get_rng_state(gpu) for gpu in gpus]
    cpu_state = torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(cpu_state)
        for gpu, state in zip(gpus, states, strict=True):
            backend = torch.get_device_module(gpu)
            if not torch.equal(backend.get_rng_state(gpu), state):
                backend.set_rng_state(state, gpu)
