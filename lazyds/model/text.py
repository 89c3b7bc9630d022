"""How much room strings take, which their dtype does not say."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyds.model.runs import Rows

# Text whose mean string is longer counts by its real size. Shorter text counts as the first release
# had it, since checksums, keys and the orders of streams rest on that.
LONG_STRING_BYTES = 256
# Neighbours are cheap to read together, but alike.
_RUNS, _RUN_ROWS = 32, 8
_SAMPLE_BYTES = 4 << 20


def mean_string_bytes(texts: NDArray[Any]) -> int:
    """The mean size in UTF-8 of an array's strings."""
    return math.ceil(sum(len(text.encode()) for text in texts.flat) / max(1, texts.size))


def sampled_string_bytes(take: Callable[[Rows], NDArray[Any]], shape: tuple[int, ...]) -> int:
    """The same for rows from all over a column: always the same ones, and few if they are large."""
    length, strings = shape[0], math.prod(shape[1:])
    first = mean_string_bytes(take(np.unique(np.arange(1, 6, 2) * length // 6)))
    rows = max(1, _SAMPLE_BYTES // (strings * (first + 64)))
    if length <= min(rows, _RUNS * _RUN_ROWS):
        return mean_string_bytes(take(np.arange(length)))
    runs = min(rows, _RUNS)
    starts = np.array([(2 * run + 1) * length // (2 * runs) for run in range(runs)])
    chosen = starts[:, None] + np.arange(min(_RUN_ROWS, rows // runs))
    return mean_string_bytes(take(np.unique(chosen[chosen < length])))
