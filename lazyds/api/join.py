"""`join`: a view with a table's columns as more variables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
import xarray as xr

from lazyds.convert.dataset import from_dataset, to_dataset
from lazyds.errors import DatasetError, SourceError
from lazyds.model.batches import Values
from lazyds.model.table import SAMPLE, Table
from lazyds.sources.options import check_choice
from lazyds.sources.tables.matching import match_rows
from lazyds.sources.tables.reading import read_table
from lazyds.sources.tables.values import column_variables
from lazyds.storage.urls import PathLike
from lazyds.views.added_variables import with_variables
from lazyds.views.legends import described_variable
from lazyds.views.selection import select_rows


def join(
    ds: xr.Dataset,
    table: pd.DataFrame | PathLike,
    *,
    on: str,
    key: str = "name",
    columns: Sequence[str] | None = None,
    on_missing: Literal["raise", "skip"] = "raise",
) -> xr.Dataset:
    """A view with a table's columns as more variables. It copies no images.

    The table is read now. A column of lists becomes a ragged variable, and one of objects a
    variable for each field. Rows that fit no sample are passed over.

    Args:
        ds: Any dataset with a `sample` dimension.
        table: A DataFrame, or the path or URL of a CSV, TSV, JSON Lines or Parquet file.
        on: The column that says which sample a row is for. A name may lack its folders and its
            suffix, as long as it fits one sample.
        key: The variable of text or whole numbers that `on` is matched to. Samples may share one.
        columns: The columns to add. The default is all the others that have a heading.
        on_missing: `"skip"` leaves out samples that have no row, and rows that have no key, with a
            warning. `attrs["samples_without_row"]` counts the samples.

    Examples:
        >>> import lazyds, pandas, xarray
        >>> ds = xarray.Dataset({"name": ("sample", ["a.jpg", "b.jpg"])})
        >>> ages = pandas.DataFrame({"file": ["b", "a"], "age": [61, 34]})
        >>> lazyds.join(ds, ages, on="file")["age"].values.tolist()
        [34, 61]
    """
    check_choice("on_missing", on_missing, ("raise", "skip"))
    # A DataFrame that was read without headings has numbers for them.
    samples, on = from_dataset(ds), str(on)
    names = _keys(samples, key)
    raw = read_table(table, on)
    rows = match_rows(raw, on, names, skip=on_missing == "skip")
    raw, attrs = raw.without_keyless(on), dict(samples.attrs)
    if lost := int((rows < 0).sum()):
        samples, rows = select_rows(samples, np.flatnonzero(rows >= 0)), rows[rows >= 0]
        attrs["samples_without_row"] = attrs.get("samples_without_row", 0) + lost
    if columns is None:
        columns = [heading for heading in raw.headings if heading != on]
    variables: dict[str, Values] = {}
    for heading in [columns] if isinstance(columns, str) else dict.fromkeys(map(str, columns)):
        for name, values in column_variables(raw, heading, rows):
            if variables.setdefault(name, values) is not values or name == SAMPLE:
                raise SourceError(
                    f"The column {heading!r} of {raw.label} gives the variable {name!r}, whose "
                    "name is taken. Rename it, or leave it out with columns=."
                )
    # A class map that is left from a dropped variable would misname the new one's classes.
    attrs = {
        name: each for name, each in attrs.items() if described_variable(name) not in variables
    }
    return to_dataset(with_variables(replace(samples, attrs=attrs), variables))


def _keys(samples: Table, key: str) -> list[str]:
    field = samples.only([key]).fields[key]
    if field.dims != (SAMPLE,) or field.column.dtype.kind not in "Tiu":
        raise DatasetError(
            f"{key!r} is {field.column.dtype} on {field.dims}, but a key is one string or one "
            "whole number for each sample. Convert it with astype, or name another with key=."
        )
    return list(map(str, field.column.load().tolist()))
