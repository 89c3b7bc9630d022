"""`concat`: datasets end to end."""

from collections.abc import Iterable

import xarray as xr

from lazyds.convert.dataset import from_dataset, to_dataset
from lazyds.errors import DatasetError
from lazyds.views.concatenation import concat_tables


def concat(datasets: Iterable[xr.Dataset]) -> xr.Dataset:
    """Join datasets along `sample`, ragged variables included, as a view that copies nothing.

    They must have the same variables, dtypes and row shapes, the same label meanings and units,
    and equal values in variables without `sample`. Other attrs that differ are dropped.
    """
    if isinstance(datasets, xr.Dataset):
        raise TypeError("Give the datasets in a list: lazyds.concat([first, second]).")
    tables = [from_dataset(ds) for ds in datasets]
    if not tables:
        raise DatasetError("There is nothing to join. Give at least one dataset.")
    return to_dataset(concat_tables(tables))
