"""`select`: a view of chosen samples."""

from typing import Any

import xarray as xr

from lazyds.convert.dataset import from_dataset, to_dataset
from lazyds.views.selection import as_rows, select_rows


def select(ds: xr.Dataset, rows: Any) -> xr.Dataset:
    """A view of some samples, which copies nothing and keeps the fast read path.

    Unlike `ds.isel`, it also narrows ragged values to those of the chosen samples.

    Args:
        ds: Any dataset with a `sample` dimension.
        rows: Positions, in any order and with repeats; a slice; or a boolean mask, which may be
            lazy, such as `ds.label == 3`.

    Examples:
        >>> import lazyds, xarray as xr
        >>> ds = xr.Dataset({"x": ("sample", [10, 20, 30])})
        >>> lazyds.select(ds, [2, 0]).x.values.tolist()
        [30, 10]
        >>> lazyds.select(ds, ds.x > 10).x.values.tolist()
        [20, 30]
    """
    table = from_dataset(ds)
    return to_dataset(select_rows(table, as_rows(rows, len(table))))
