"""Random numbers as pure functions of a seed and a counter.

NumPy's generators have state to save, and may change their streams between releases. These give
the same draws on any machine, in any order, on any thread.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lazyds.digests import digest_json
from lazyds.model.runs import Rows

Seeds: TypeAlias = NDArray[np.uint64]
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def seed_of(*parts: int | str) -> np.uint64:
    """One seed from several. Unlike a sum, it tells seed 0's epoch 1 from seed 1's epoch 0."""
    return np.uint64(int(digest_json(parts)[:16], 16))


def draw(seed: np.uint64 | Seeds, counters: Rows) -> Seeds:
    """64 random bits for each counter, by SplitMix64. The arguments broadcast."""
    bits = (counters.astype(np.uint64) + np.uint64(1)) * _GOLDEN + seed
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def uniform(seed: np.uint64 | Seeds, counters: Rows) -> NDArray[np.float64]:
    """A number in [0, 1) for each counter."""
    return (draw(seed, counters) >> np.uint64(11)).astype(np.float64) * 2.0**-53
