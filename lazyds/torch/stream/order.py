"""The order of an epoch, as a pure function of seed, epoch and position. No order is ever held.

In this package, a *window* is the set of blocks that a block shuffle holds and mixes at one time.
Only `window_blocks` is about the views that `lazyds.windows` makes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lazyds.model.draws import Seeds, draw, seed_of, uniform
from lazyds.model.runs import Rows, group_by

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
class BlockShape:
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

    def __init__(self, size: int, blocks: BlockShape, seed: int, epoch: int) -> None:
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
        budget: The memory that a block shuffle may hold. Without any, no window is held, and each
            batch is read by itself.
        released: The first release's sampling for the same arguments, if long text makes today's
            differ. A state that the first release saved resumes with it.
        epoch_size: The draws in an epoch, where that is not `size`.
    """

    size: int
    seed: int
    shuffle: bool
    blocks: BlockShape | None = None
    stored_order: Rows | None = None
    cumulative: NDArray[np.float64] | None = None
    budget: int = 0
    released: "Sampling | None" = None
    epoch_size: int | None = None

    @property
    def epoch_draws(self) -> int:
        return self.epoch_size or self.size

    @property
    def cycle_draws(self) -> int:
        """Weights are met within each epoch. Without any, a cycle is each sample once."""
        return self.size if self.cumulative is None else self.epoch_draws


class CycleOrder:
    """One cycle through the data. A position gives a draw, and a draw gives a row.

    Without weights the draw is the row. With them, draw `v` of `n` falls at random in the `v`-th
    of `n` equal parts of the total weight. So neighbouring draws are neighbouring rows, which the
    block shuffle needs, and each row is drawn within two of its expected number of times.
    """

    def __init__(self, sampling: Sampling, number: int) -> None:
        self.sampling, self.number = sampling, number
        self._jitter = seed_of("weights", sampling.seed, number)
        self._augment = seed_of("augment", sampling.seed, number)
        self._order: Permutation | BlockShuffle | None = None
        if sampling.blocks:
            self._order = BlockShuffle(sampling.cycle_draws, sampling.blocks, sampling.seed, number)
        elif sampling.shuffle:
            self._order = Permutation(sampling.cycle_draws, seed_of("order", sampling.seed, number))

    def __call__(self, positions: Rows) -> tuple[Rows, Seeds]:
        size, cumulative = self.sampling.cycle_draws, self.sampling.cumulative
        rows = draws = self._order(positions) if self._order else positions
        if cumulative is not None:
            targets = (draws + uniform(self._jitter, draws)) * (cumulative[-1] / size)
            below_total = np.minimum(targets, np.nextafter(cumulative[-1], 0))
            rows = np.searchsorted(cumulative, below_total, "right")
        if self.sampling.stored_order is not None:
            rows = self.sampling.stored_order[rows]
        # Seeded by its draw, a row that weights repeat gets other pixels each time.
        return rows, draw(self._augment, rows if cumulative is None else draws)


class EpochOrder:
    """One epoch's order. Cycles lie end to end, and each epoch takes the next stretch of them.

    An epoch is exactly one cycle, unless it has an `epoch_size` and no weights.
    """

    def __init__(self, sampling: Sampling, epoch: int) -> None:
        self.sampling = sampling
        self._first, self._offset = epoch, 0
        if sampling.epoch_size:
            self._first, self._offset = divmod(epoch * sampling.epoch_size, sampling.cycle_draws)
        self._cycle = CycleOrder(sampling, self._first)

    def __call__(self, positions: Rows) -> tuple[Rows, Seeds]:
        """The row at each position, and the seed for its augmentation."""
        size = self.sampling.epoch_draws
        if len(positions) and positions[-1] >= size:
            # Padding repeats the end of the epoch, whose blocks are already in memory.
            positions = np.where(positions < size, positions, size - 1 - positions % size)
        if size == self.sampling.cycle_draws:
            return self._cycle(positions)
        later, within = np.divmod(positions + self._offset, self.sampling.cycle_draws)
        rows, seeds = np.empty(len(positions), np.int64), np.empty(len(positions), np.uint64)
        for count, at in group_by(later):
            if (cycle := self._cycle).number != self._first + count:
                cycle = self._cycle = CycleOrder(self.sampling, self._first + count)
            rows[at], seeds[at] = cycle(within[at])
        return rows, seeds

    def windows(self, start: int) -> Iterator[tuple[int, int]]:
        """The positions at which each window of a block shuffle begins and ends, from `start`."""
        blocks, cycle = self.sampling.blocks, self.sampling.cycle_draws
        assert blocks
        length, count = blocks.rows * blocks.per_window, blocks.windows(cycle)
        while start < self.sampling.epoch_draws:
            within = (start + self._offset) % cycle
            ended = within // length + 1
            end = start - within + (ended * length if ended < count else cycle)
            yield start, min(end, self.sampling.epoch_draws)
            start = end
