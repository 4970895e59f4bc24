"""Forms with planted faults. The process that tries them imports this file."""

import os
import time

from handgrad.compiler.cuda.plain import Loop


class Right(Loop):
    name = "right"


class Slow(Loop):
    name = "slow"

    def run_loop(self, memory):
        time.sleep(0.2)
        super().run_loop(memory)


class WrongBackward(Loop):
    name = "wrong"

    def run_loop(self, memory):
        super().run_loop(memory)
        if memory.buffers.stages.is_backward:
            memory["sums"] *= 1.001


class Crashing(Loop):
    name = "crashing"

    def run_loop(self, memory):
        os._exit(11)


class Raising(Loop):
    name = "raising"

    def run_loop(self, memory):
        raise RuntimeError("an illegal memory access")


class Hanging(Loop):
    name = "hanging"

    def run_loop(self, memory):
        time.sleep(1000)
