"""Finds out-of-bounds accesses and races on global memory in one interpreted launch.

Programs run in any order on a GPU, and so do the threads of one program between two barriers.
A race is therefore a store and another access to the same element, either from two programs, or
(the store first) from one program with no `tl.debug_barrier()` in between. Atomics do not race
with each other.
"""

import numpy as np
import torch


class OutOfBounds(Exception):
    pass


class Race(Exception):
    pass


class _Region:
    """The span of one argument, and when each element was last touched."""

    def __init__(self, x):
        count = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        self.start, self.itemsize = x.data_ptr(), x.element_size()
        self.end = self.start + count * self.itemsize
        # Times on the launch's clock; 0 is never. Pages that are not touched cost no memory.
        self.stored, self.first_load, self.first_atomic = (
            np.zeros(count, np.int32) for _ in range(3)
        )


def _tensors(arguments):
    for x in arguments:
        if isinstance(x, tuple):
            yield from _tensors(x)
        elif isinstance(x, torch.Tensor) and x.numel():
            yield x


class Launch:
    def __init__(self, arguments):
        self.regions = [_Region(x) for x in _tensors(arguments)]
        self.program = None
        self.clock = self.program_began = 0  # the clock ticks with each program and barrier

    def barrier(self):
        self.clock += 1

    def access(self, kind, addresses, program):
        if program != self.program:
            self.clock += 1
            self.program, self.program_began = program, self.clock
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        region = next((r for r in self.regions if r.start <= low and high < r.end), None)
        if region is None:
            raise OutOfBounds(f"a {kind} of program {program} is outside the kernel's arguments")
        if not self._record(kind, region, (addresses - region.start) // region.itemsize):
            raise Race(f"a {kind} of program {program} races with an earlier access")

    def _record(self, kind, region, index):
        """Notes the access, and returns whether it is safe."""
        stored = region.stored[index]
        if self._by_another(stored) or (stored == self.clock).any():
            return False
        for other, times in (("load", region.first_load), ("atomic", region.first_atomic)):
            first = times[index]
            if kind == other:
                times[index] = np.where(first == 0, self.clock, first)
            elif self._by_another(first):
                return False
        if kind == "store":
            region.stored[index] = self.clock
        return True

    def _by_another(self, times):
        return ((times > 0) & (times < self.program_began)).any()
