"""The order of an epoch, as a pure function of seed, epoch and position. No order is ever held."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lazyds.model.draws import Seeds, draw, seed_of, uniform
from lazyds.model.runs import Rows

# Up to this size a permutation is a sorted table. A Feistel network mixes tiny ranges poorly.
_TABLE_SIZE = 4096
_ROUNDS = 6


class Permutation:
    """A seeded shuffle of `range(size)`, in memory that grows with the square root of its size.

    It is a Feistel network over the cells of a grid just large enough, whose round functions are
    random tables. A result past the end goes through again.
    """

    def __init__(self, size: int, seed: np.uint64) -> None:
        self.size = size
        if size <= _TABLE_SIZE:
            self._table = np.argsort(draw(seed, np.arange(size)))
            return
        self._width = math.isqrt(size - 1) + 1
        bits = draw(seed, np.arange(_ROUNDS * self._width)).reshape(_ROUNDS, -1)
        self._table = (bits % np.uint64(self._width)).astype(np.int64)

    def __call__(self, positions: Rows) -> Rows:
        if self.size <= _TABLE_SIZE:
            return self._table[positions]
        results = self._scramble(positions)
        while len(outside := np.flatnonzero(results >= self.size)):
            results[outside] = self._scramble(results[outside])
        return results

    def _scramble(self, cells: Rows) -> Rows:
        left = cells // self._width
        right = cells - left * self._width
        for table in self._table:
            left += table.take(right)
            left -= self._width * (left >= self._width)
            left, right = right, left
        return left * self._width + right


@dataclass(frozen=True)
class Blocks:
    """The shape of a block shuffle: `per_window` blocks of `rows` are mixed at a time."""

    rows: int
    per_window: int

    def windows(self, size: int) -> int:
        """The last window takes what is left, which is from a half to one and a half of one."""
        return max(1, round(size / (self.rows * self.per_window)))


class BlockShuffle:
    """Shuffles blocks of neighbouring rows, then deals a row from each block of a window in turn.

    Dealing in turn mixes a batch as well as can be. And since ranks take positions in turn too,
    each block goes to one rank whenever their number divides the blocks of a window.
    """

    def __init__(self, size: int, blocks: Blocks, seed: int, epoch: int) -> None:
        self.size, self.blocks = size, blocks
        self._whole, self._tail = divmod(size, blocks.rows)
        self._block_order = Permutation(self._whole, seed_of("blocks", seed, epoch))
        self._row_order = Permutation(blocks.rows, seed_of("rows", seed, epoch))
        self._tail_order = Permutation(self._tail, seed_of("tail", seed, epoch))
        self._turns = seed_of("turns", seed, epoch)

    def __call__(self, positions: Rows) -> Rows:
        rows, width, tail = self.blocks.rows, self.blocks.per_window, self._tail
        last = self.blocks.windows(self.size) - 1
        window = np.minimum(positions // (rows * width), last)
        within = positions - window * (rows * width)
        # The short block at the end of the data takes part in the last window's first rounds.
        whole = self._whole - last * width
        early = (window == last) & (within < tail * (whole + 1))
        late = (window == last) & ~early
        slots = np.where(early, whole + 1, np.where(late, max(1, whole), width))
        turn, slot = np.divmod(within - late * tail, slots)
        short = early & (slot == whole)
        results = np.empty(len(positions), np.int64)
        results[short] = self._whole * rows + self._tail_order(turn[short])
        block = self._block_order((window * width + slot)[~short])
        offset = (draw(self._turns, block) % np.uint64(rows)).astype(np.int64)
        results[~short] = block * rows + (self._row_order(turn[~short]) + offset) % rows
        return results


@dataclass(frozen=True)
class Sampling:
    """All that decides the order but the epoch.

    Attributes:
        stored_order: The rows in the order in which they are stored, where that is another.
        cumulative: The running sum of the weights, in stored order.
    """

    size: int
    seed: int
    shuffle: bool
    blocks: Blocks | None = None
    stored_order: Rows | None = None
    cumulative: NDArray[np.float64] | None = None


class Epoch:
    """One epoch's order. A position gives a draw, and a draw gives a row.

    Without weights the draw is the row. With them, draw `v` of `n` falls at random in the `v`-th
    of `n` equal parts of the total weight. So neighbouring draws are neighbouring rows, which the
    block shuffle needs, and each row is drawn within two of its expected number of times.
    """

    def __init__(self, sampling: Sampling, epoch: int) -> None:
        self.sampling = sampling
        self._jitter = seed_of("weights", sampling.seed, epoch)
        self._augment = seed_of("augment", sampling.seed, epoch)
        self._order: Permutation | BlockShuffle | None = None
        if sampling.blocks:
            self._order = BlockShuffle(sampling.size, sampling.blocks, sampling.seed, epoch)
        elif sampling.shuffle:
            self._order = Permutation(sampling.size, seed_of("order", sampling.seed, epoch))

    def __call__(self, positions: Rows) -> tuple[Rows, Seeds]:
        """The row at each position, and the seed for its augmentation."""
        size, cumulative = self.sampling.size, self.sampling.cumulative
        if len(positions) and positions[-1] >= size:
            # Padding repeats the end of the epoch, whose blocks are already in memory.
            positions = np.where(positions < size, positions, size - 1 - positions % size)
        rows = draws = self._order(positions) if self._order else positions
        if cumulative is not None:
            targets = (draws + uniform(self._jitter, draws)) * (cumulative[-1] / size)
            below_total = np.minimum(targets, np.nextafter(cumulative[-1], 0))
            rows = np.searchsorted(cumulative, below_total, "right")
        if self.sampling.stored_order is not None:
            rows = self.sampling.stored_order[rows]
        # Seeded by its draw, a row that weights repeat gets other pixels each time.
        return rows, draw(self._augment, rows if cumulative is None else draws)
