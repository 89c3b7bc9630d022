"""From a stream's options to its `Sampling`: the size of blocks, and weights."""

import math
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from lazyds.errors import DatasetError, warn
from lazyds.model.column import Selected
from lazyds.model.dataset import from_dataset
from lazyds.model.splitting import codes_of
from lazyds.model.table import SAMPLE, Table
from lazyds.progress import format_bytes
from lazyds.torch.order import Blocks, Sampling

# One window is dealt while the next is read, and the last may be half as large again.
WINDOWS_IN_BUDGET = 3
# Larger blocks read no faster, and more of them mix better.
_BLOCK_BYTES = 1 << 20
_FEWEST_BLOCKS = 96
# The common numbers of ranks divide this.
_BLOCKS_MULTIPLE = 48
_INDEX_BYTES = 64


def balanced_weights(ds: xr.Dataset, key: str = "label") -> NDArray[np.float64]:
    """A weight for each sample, such that every value of `key` is drawn equally often."""
    classes = codes_of(from_dataset(ds), key)
    return np.asarray(1.0 / np.bincount(classes)[classes])


def plan_sampling(table: Table, shuffle: object, seed: int, budget: int, weights: Any) -> Sampling:
    if shuffle not in (True, False, "block"):
        raise ValueError(f"shuffle must be True, False or 'block', not {shuffle!r}.")
    blocks = stored_order = cumulative = None
    if shuffle == "block" and len(table):
        blocks, stored_order = _plan_blocks(table, budget)
    if weights is not None:
        values = np.asarray(weights, np.float64)
        sound = np.isfinite(values).all() and (values >= 0).all() and 0 < values.sum() < np.inf
        if values.shape != (len(table),) or not sound:
            raise DatasetError(
                f"weights must be {len(table)} finite numbers, none negative and not all zero; "
                f"these have shape {values.shape} and a sum of {values.sum()}."
            )
        cumulative = np.cumsum(values if stored_order is None else values[stored_order])
    return Sampling(len(table), seed, bool(shuffle), blocks, stored_order, cumulative)


def sample_bytes(table: Table) -> int:
    """What a sample takes on average."""
    return math.ceil(sum(column.nbytes for _, column in table.columns()) / max(1, len(table)))


def _plan_blocks(table: Table, budget: int) -> tuple[Blocks, Any]:
    size, each = len(table), sample_bytes(table) + _INDEX_BYTES
    heaviest = max(table.fields.values(), key=lambda field: field.column.nbytes)
    column = heaviest.column
    grain = max(column.grain, column.block_rows or 1)
    if heaviest.dims[0] != SAMPLE:
        grain = math.ceil(grain * size / max(1, len(column)))
    window = max(1, budget // WINDOWS_IN_BUDGET // each)
    rows = max(1, min(_BLOCK_BYTES // each, min(window, size) // _FEWEST_BLOCKS))
    if size > window or rows >= grain:
        rows = max(1, rows // grain) * grain
    count = max(1, window // rows)
    if size > window and count < 32:
        warn(
            f"A memory_budget of {format_bytes(budget)} mixes only {count} of this dataset's "
            f"chunks at a time, so batches will be full of neighbours. Allow "
            f"{format_bytes(_FEWEST_BLOCKS * rows * each * WINDOWS_IN_BUDGET)}, or materialize "
            "it, which gives small chunks."
        )
    multiple = _BLOCKS_MULTIPLE if count >= _FEWEST_BLOCKS else 8 if count >= 8 else 1
    if heaviest.dims[0] != SAMPLE:
        column = table.ragged[heaviest.dims[0]].count
    # Only the outermost selection is undone. To look deeper would change released orders.
    stored = column.rows if isinstance(column, Selected) else None
    in_order = stored is None or (np.diff(stored) >= 0).all()
    order = None if stored is None or in_order else np.argsort(stored, kind="stable")
    return Blocks(rows, count // multiple * multiple), order
