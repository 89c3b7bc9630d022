"""`concat`: datasets end to end."""

from collections.abc import Iterable
from typing import Literal

import xarray as xr

from lazyds.convert.dataset import from_dataset, to_dataset
from lazyds.errors import DatasetError
from lazyds.views.concatenation import concat_tables


def concat(
    datasets: Iterable[xr.Dataset], *, classes: Literal["same", "union"] = "same"
) -> xr.Dataset:
    """Join datasets along `sample`, ragged variables included, as a view that copies nothing.

    They must have the same variables, dtypes and row shapes, the same label meanings and units,
    and equal values in variables without `sample`. Other attrs that differ are dropped.

    Args:
        datasets: The datasets to join, in order.
        classes: `"union"` joins datasets whose `class_to_index` differ, and relabels them by name
            as they are read. The first keeps its numbers, and the others' new classes follow.

    Examples:
        >>> import lazyds, xarray as xr
        >>> first = xr.Dataset({"x": ("sample", [1, 2])})
        >>> second = xr.Dataset({"x": ("sample", [3])})
        >>> lazyds.concat([first, second]).x.values.tolist()
        [1, 2, 3]
    """
    if not isinstance(classes, str) or classes not in ("same", "union"):
        raise DatasetError(f"classes must be 'same' or 'union', not {classes!r}.")
    if isinstance(datasets, xr.Dataset):
        raise TypeError("Give the datasets in a list: lazyds.concat([first, second]).")
    tables = [from_dataset(ds) for ds in datasets]
    if not tables:
        raise DatasetError("There is nothing to join. Give at least one dataset.")
    return to_dataset(concat_tables(tables, relabel=classes == "union"))
