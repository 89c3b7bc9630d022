"""`sample`: one sample as NumPy values."""

from collections.abc import Sequence
from typing import Any

import xarray as xr

from lazyds.convert.dataset import item_table
from lazyds.model.batches import read_batch
from lazyds.views.selection import as_rows


def sample(ds: xr.Dataset, row: int, *, keys: Sequence[str] | None = None) -> dict[str, Any]:
    """One sample as a dict of NumPy values, with just its own part of each ragged variable.

    Args:
        ds: Any dataset with a `sample` dimension.
        row: The sample's position.
        keys: The variables to read. The default is all that lie along the samples.

    Examples:
        >>> import lazyds, xarray as xr
        >>> ds = xr.Dataset({"point": (("sample", "axis"), [[1, 2], [3, 4]])})
        >>> lazyds.sample(ds, 1)
        {'point': array([3, 4])}
    """
    table = item_table(ds, keys)
    batch = read_batch(table, as_rows([row], len(table)))
    return {name: each if name in batch.counts else each[0] for name, each in batch.values.items()}
