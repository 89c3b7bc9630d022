"""Variable-length numbers in the other byte order, which h5py mislabels as native."""

import functools
import io

import h5py
import numpy as np

from lazyds.model.column import Array


def true_rows(rows: Array, base: np.dtype[np.generic]) -> Array:
    """The rows that h5py read from a variable-length type of `base`, with their true values."""
    if base.isnative or not _h5py_mislabels():
        return rows
    mended = np.empty(rows.shape, object)
    for index, row in np.ndenumerate(rows):
        mended[index] = row.byteswap()
    return mended


@functools.cache
def _h5py_mislabels() -> bool:
    # Asked of h5py itself, so that its mending of this does not make ours wrong.
    foreign = np.dtype(np.int16).newbyteorder()
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("probe", (1,), h5py.vlen_dtype(foreign))
        dataset[0] = np.array([1, 2], foreign)
        return bool(dataset[0][0] != 1)
