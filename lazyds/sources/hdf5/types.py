"""From HDF5's types to the dtypes and values of variables."""

import functools
import io
from typing import Any

import h5py
import numpy as np

from lazyds.model.column import TEXT, Array


def value_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    """What a leaf's values become. Raises `TypeError` unless they are plain numbers or text."""
    if h5py.check_string_dtype(stored):
        return TEXT
    if h5py.check_ref_dtype(stored):
        raise TypeError("it holds HDF5 references, which mean nothing outside the file")
    if stored.type in (np.longdouble, np.clongdouble):
        raise TypeError("it holds extended-precision numbers, which Zarr cannot store")
    if stored.kind not in "biufcmM":
        raise TypeError(f"its type, {stored}, holds neither plain numbers nor text")
    # By its string, so that the dtype loses h5py's metadata.
    return np.dtype(stored.newbyteorder("=").str)


def is_verbatim(stored: h5py.h5t.TypeID) -> bool:
    """Whether the stored bytes are just what h5py would put in an array."""
    return not stored.dtype.hasobject and stored == h5py.h5t.py_create(stored.dtype, logical=True)


def native_rows(rows: Array, base: np.dtype[np.generic]) -> Array:
    """The rows that h5py read from a variable-length type of `base`, with the right values.

    h5py gives rows that are stored in the other byte order a native dtype, without swapping them.
    """
    if base.isnative or not _h5py_mislabels():
        return rows
    mended = np.empty(rows.shape, object)
    for index, row in np.ndenumerate(rows):
        mended[index] = row.byteswap()
    return mended


@functools.cache
def _h5py_mislabels() -> bool:
    # Tried out and not assumed, so that the rows are not swapped twice once h5py is mended.
    foreign = np.dtype(np.int16).newbyteorder()
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("probe", (1,), h5py.vlen_dtype(foreign))
        dataset[0] = np.array([1, 2], foreign)
        return bool(dataset[0][0] != 1)
