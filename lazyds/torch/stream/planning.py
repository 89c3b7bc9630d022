"""Choosing a stream's sampling: above all, the blocks that fit into its memory budget."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from lazyds.errors import warn
from lazyds.model.column import TEXT, Column, RowsView
from lazyds.model.holding import has_windows
from lazyds.model.runs import Rows
from lazyds.model.table import SAMPLE, Table
from lazyds.model.text import LONG_STRING_BYTES, mean_string_bytes
from lazyds.progress import format_bytes
from lazyds.torch.stream.order import BlockShape, Sampling
from lazyds.torch.stream.weights import checked_epoch_size, checked_weights
from lazyds.torch.stream.window_blocks import blocks_of_windows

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
