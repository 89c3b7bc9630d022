"""`to_hdf5`: a dataset as an HDF5 file, by default the one that BigGAN-PyTorch reads."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import h5py
import xarray as xr

from lazyds.convert.blocks import columns_under, computation_of
from lazyds.convert.dataset import from_dataset
from lazyds.errors import DatasetError
from lazyds.export.outputs import biggan_outputs, plain_outputs
from lazyds.export.writing import new_file, write_attrs, write_dataset
from lazyds.imaging.fields import layout_of
from lazyds.model.provenance import roots_of
from lazyds.model.table import CACHE_ATTRS, Table
from lazyds.progress import progress as reporting
from lazyds.progress import showing
from lazyds.storage.urls import PathLike, as_location, is_url, redact

BIGGAN_CHUNK_ROWS = 500
_SUFFIXES = (".h5", ".hdf5", ".hdf")


def to_hdf5(
    ds: xr.Dataset,
    path: PathLike,
    *,
    keys: Sequence[str] | Mapping[str, str] | None = None,
    compression: Literal["lzf", "gzip"] | None = None,
    chunk_rows: int | None = None,
    legacy_darkening: bool = False,
    progress: bool | None = None,
) -> Path:
    """Write a dataset to an HDF5 file, which appears whole or not at all. Returns its path.

    An image dataset is written as BigGAN's `imgs`, uint8 (N, 3, S, S), and `labels`, int64 (N,).
    Of any other dataset, all variables are written. An HDF5 file that is already at `path` is
    replaced, unless the dataset was read from it.

    Args:
        ds: The dataset to write.
        path: The local file to make.
        keys: Write only these variables, and not BigGAN's layout. Give a list of their names, or a
            mapping from each path in the file to a variable's name.
        compression: `"lzf"`, which BigGAN uses, `"gzip"`, or `None`.
        chunk_rows: The rows in an HDF5 chunk. By default BigGAN's file has 500, and any other file
            has chunks only if it is compressed.
        legacy_darkening: Lower the pixel values 1 to 63 by one, as BigGAN's own conversion does.
        progress: Whether to report on long work. The default is yes, unless `LAZYDS_PROGRESS=0`.

    Examples:
        >>> import lazyds, xarray as xr
        >>> path = lazyds.to_hdf5(xr.Dataset({"x": ("sample", [1, 2, 3])}), "numbers.h5")
        >>> lazyds.open(path).x.values.tolist()
        [1, 2, 3]
    """
    if compression not in ("lzf", "gzip", None):
        raise ValueError(f"compression must be 'lzf', 'gzip' or None, not {compression!r}.")
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"chunk_rows must be at least 1, not {chunk_rows!r}.")
    table, attrs = from_dataset(ds), {}
    if keys is None and any(layout_of(each) not in (None, "hw") for each in table.fields.values()):
        outputs = biggan_outputs(table, chunk_rows or BIGGAN_CHUNK_ROWS, legacy_darkening)
    elif legacy_darkening:
        raise ValueError("legacy_darkening is for BigGAN's file: an image dataset, without keys=.")
    else:
        outputs = plain_outputs(table, keys, chunk_rows, bool(compression))
        attrs = {name: value for name, value in table.attrs.items() if name not in CACHE_ATTRS}
    target = _target(path, ds, table)
    total = sum(each.column.nbytes for each in outputs.values())
    with (
        new_file(target) as file,
        showing(progress),
        reporting(f"Writing {target.name}", total) as advance,
    ):
        write_attrs(file, attrs)
        for name, output in outputs.items():
            write_dataset(file, name, output, compression, target, advance)
    return target


def _target(path: PathLike, ds: xr.Dataset, table: Table) -> Path:
    location = as_location(path)
    if is_url(location):
        raise DatasetError(f"Cannot write to {redact(location)}. Write a local file, and copy it.")
    target = Path(os.path.realpath(location))
    if target.exists() and not target.is_file():
        raise DatasetError(f"{location} is not a file. Name the file to write.")
    if target.exists() and _is_source(target, ds, table):
        raise DatasetError(f"The dataset comes from {location}. Write to another file.")
    # It may be a source that the dataset no longer knows, such as an image or a class map.
    is_named_so = Path(location).suffix.lower() in _SUFFIXES
    if target.exists() and target.stat().st_size and not (is_named_so or h5py.is_hdf5(target)):
        raise DatasetError(f"{location} exists, and is not HDF5. Delete it, or name another file.")
    return target


def _is_source(target: Path, ds: xr.Dataset, table: Table) -> bool:
    columns = [column for _, column in table.columns()]
    for array in [computation_of(column) for column in columns if column.uses_dask]:
        columns += columns_under(array)
    roots = {id(root): root for column in columns for root in roots_of(column.provenance)}
    paths = [path for root in roots.values() for path in root.paths()]
    encodings = [ds.encoding, *(each.encoding for each in ds.variables.values())]
    paths += [str(each["source"]) for each in encodings if "source" in each]
    paths += ds.encoding.get("source_files", [])
    if any(os.path.exists(path) and target.samefile(path) for path in paths):
        return True
    # A cache knows its sources only by name and size.
    listed = table.attrs.get("sources")
    return isinstance(listed, list) and any(
        isinstance(each, dict)
        and (each.get("name"), each.get("size")) == (target.name, target.stat().st_size)
        for each in listed
    )
