"""Large arrays whose memory is used again once nothing refers to them.

The allocator hands large blocks back to the system, which clears each page when it is next touched.
"""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lazyds.model.column import Array

# The allocator itself reuses what is smaller.
_LEAST_BYTES = 4 << 20
# Enough to keep a loop supplied. The rest of many arrays that go at once return to the system.
_MOST_KEPT = 4


class Recycler:
    """Makes arrays of about one size. Threads can share it, and a copy starts empty."""

    def __init__(self) -> None:
        self._free: deque[Array] = deque(maxlen=_MOST_KEPT)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recycler, ()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """`np.empty`, where an earlier array was if that is free and large enough."""
        size = math.prod(shape) * (dtype := np.dtype(dtype)).itemsize
        if size < _LEAST_BYTES or dtype.kind not in "biufc":
            return np.empty(shape, dtype)
        memory = self._memory(size)
        # Through a memoryview, so that every view of `values` refers to it and not to `memory`.
        values = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(values, _give_back, weakref.ref(self), memory).atexit = False
        return values.reshape(shape)

    def _memory(self, size: int) -> Array:
        try:
            # What is too small goes before more is taken, so that a budget holds.
            while len(memory := self._free.pop()) < size:
                del memory
        except IndexError:
            return np.empty(size, np.uint8)
        return memory


def _give_back(owner: "weakref.ref[Recycler]", memory: Array) -> None:
    if recycler := owner():
        recycler._free.append(memory)
