"""The order of an epoch, as a pure function of seed, epoch and position. No order is ever held."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazyds.errors import warn
from lazyds.model.column import TEXT, Column, RowsView
from lazyds.model.draws import Seeds, draw, seed_of, uniform
from lazyds.model.holding import has_windows
from lazyds.model.runs import Rows, group_by
from lazyds.model.table import SAMPLE, Table
from lazyds.model.text import LONG_STRING_BYTES, mean_string_bytes
from lazyds.progress import format_bytes
from lazyds.torch.stream.weights import checked_epoch_size, checked_weights
from lazyds.torch.stream.window_blocks import blocks_of_windows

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
        released: What the first release made of the same arguments, where long text now makes
            that another order. It goes on from such a release's state.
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


# One window is dealt while the next is read, and the last may be half as large again.
WINDOWS_IN_BUDGET = 3
# Larger blocks read no faster, and more of them mix better.
_BLOCK_BYTES = 1 << 20
_FEWEST_BLOCKS = 96
# The common numbers of ranks divide this.
_BLOCKS_MULTIPLE = 48
_INDEX_BYTES = 64
# The windows leave this share of the budget for the decoded chunks that columns keep.
KEPT_SHARE = 1 / 8
# Text may add this much to a window before the order has to change.
_MOST_GROWTH = 1.125


def plan_sampling(
    table: Table,
    shuffle: object,
    seed: int,
    budget: int,
    weights: Any,
    epoch_size: int | None = None,
) -> Sampling:
    if shuffle not in (True, False, "block"):
        raise ValueError(f"shuffle must be True, False or 'block', not {shuffle!r}.")
    values = checked_weights(weights, len(table))
    draws = checked_epoch_size(epoch_size, len(table))

    def sampling(blocks: BlockShape | None, order: Rows | None) -> Sampling:
        weighed = None if values is None else np.cumsum(values if order is None else values[order])
        return Sampling(len(table), seed, bool(shuffle), blocks, order, weighed, epoch_size=draws)

    if shuffle != "block" or not len(table):
        return sampling(None, None)
    sizes = {name: _nbytes(column) for name, column in table.columns()}
    # The first release counted each string as its dtype does. Its order stays wherever it fits.
    nominal = {name: math.prod(c.shape) * c.dtype.itemsize for name, c in table.columns()}
    each, real = (math.ceil(sum(s.values()) / len(table)) + _INDEX_BYTES for s in (nominal, sizes))
    blocks, order = _plan_blocks(table, budget, nominal, each)
    if any(has_windows(column) for _, column in table.columns()):
        blocks = BlockShape(*blocks_of_windows(table, budget, WINDOWS_IN_BUDGET))
        return replace(sampling(blocks, order), budget=max(1, budget))
    chosen = released = sampling(blocks, order)
    held = min(len(table), WINDOWS_IN_BUDGET * blocks.rows * blocks.per_window)
    if real > _MOST_GROWTH * each and held * real > budget:
        blocks, order = _plan_blocks(table, budget, sizes, real)
        chosen, each = replace(sampling(blocks, order), released=released), real
    if len(table) > _window_rows(budget, each) and blocks.per_window < 32:
        warn(
            f"A memory_budget of {format_bytes(budget)} mixes only {blocks.per_window} of this "
            "dataset's chunks at a time, so batches will be full of neighbours. Allow "
            f"{format_bytes(_FEWEST_BLOCKS * blocks.rows * each * WINDOWS_IN_BUDGET)}, or "
            "materialize it, which gives small chunks (with force=True if it is an old cache)."
        )
    return replace(chosen, budget=max(1, budget))


def sample_bytes(table: Table) -> int:
    """What a sample takes on average."""
    return math.ceil(sum(_nbytes(column) for _, column in table.columns()) / max(1, len(table)))


def _nbytes(column: Column) -> int:
    """`nbytes`, for which text that dask computes is measured by its first rows."""
    if column.dtype == TEXT and column.uses_dask and len(column):
        size = mean_string_bytes(column.read(0, min(len(column), 32)))
        return math.prod(column.shape) * size if size > LONG_STRING_BYTES else column.nbytes
    return column.nbytes


def _window_rows(budget: int, each: int) -> int:
    return max(1, budget // WINDOWS_IN_BUDGET // each)


def _plan_blocks(
    table: Table, budget: int, sizes: dict[str, int], each: int
) -> tuple[BlockShape, Any]:
    """The blocks and the stored order, given the bytes of each variable and of a sample."""
    size, name = len(table), max(table.fields, key=sizes.__getitem__)
    heaviest = table.fields[name]
    column = heaviest.column
    is_long_text = sizes[name] > math.prod(column.shape) * column.dtype.itemsize
    grain = max(column.grain, 1 if is_long_text else column.block_rows or 1)
    if heaviest.dims[0] != SAMPLE:
        grain = math.ceil(grain * size / max(1, len(column)))
    window = _window_rows(budget, each)
    if is_long_text:
        # A chunk of the first release holds 512 strings, which may be more than a window.
        grain = min(grain, window)
    rows = max(1, min(_BLOCK_BYTES // each, min(window, size) // _FEWEST_BLOCKS))
    if size > window or rows >= grain:
        rows = max(1, rows // grain) * grain
    count = max(1, window // rows)
    multiple = _BLOCKS_MULTIPLE if count >= _FEWEST_BLOCKS else 8 if count >= 8 else 1
    if heaviest.dims[0] != SAMPLE:
        column = table.ragged[heaviest.dims[0]].count
    # Only the outermost selection is undone. To look deeper would change released orders.
    stored = column.rows if isinstance(column, RowsView) else None
    in_order = stored is None or (np.diff(stored) >= 0).all()
    order = None if stored is None or in_order else np.argsort(stored, kind="stable")
    return BlockShape(rows, count // multiple * multiple), order
