"""Image files within records, which are described and read as plain bytes.

A dataset holds one image, or one for each step. Padding stays, since decoders ignore it.
"""

import math
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s, h5t

from lazyds.model.column import Array
from lazyds.sources.hdf5.records.keys import Form

BYTE = np.dtype(np.uint8)
# Images of variable length are addressed as if each were padded to the most that HDF5 allows.
VARIABLE_WIDTH = 1 << 32
_IMAGES_AT_ONCE = 16


def is_variable_bytes(dtype: np.dtype[Any]) -> bool:
    base = h5py.check_vlen_dtype(dtype)
    return isinstance(base, np.dtype) and base == BYTE


def image_form(dataset: Any) -> Form:
    """A dataset as bytes, with those of one image last. Raises `TypeError` if it holds none."""
    shape, dtype = dataset.shape, dataset.dtype
    if not isinstance(dataset, h5d.DatasetID):
        raise TypeError("it is an attr, and not a dataset")
    if shape[:1] == (0,):
        # `[]` is how people write "none of these", in any type.
        return Form((0,), BYTE, None)
    if is_variable_bytes(dtype) and len(shape) < 2:
        count = math.prod(shape)
        slabs = (
            _read_rows(dataset, low, min(low + _IMAGES_AT_ONCE, count))
            for low in range(0, count, _IMAGES_AT_ONCE)
        )
        lengths = np.array([len(image) for slab in slabs for image in slab.ravel()], np.int64)
        return Form((*shape, VARIABLE_WIDTH), BYTE, None, lengths)
    is_string = dtype.kind in "SV" and not (dtype.names or dtype.subdtype)
    if is_string and len(shape) < 2:
        return Form((*shape, dtype.itemsize), BYTE, None)
    if dtype == BYTE and len(shape) in (1, 2):
        return Form(shape, BYTE, None)
    raise TypeError(
        f"it has shape {shape} and type {dtype}, but image files, one for each step or record, "
        "are variable-length uint8, padded rows of uint8, or fixed byte strings"
    )


def read_image_bytes(dataset: h5d.DatasetID, first: int, count: int) -> Array:
    """A stretch of the bytes that `image_form` describes. Variable ones lie within one image."""
    if is_variable_bytes(dataset.dtype):
        row, within = divmod(first, VARIABLE_WIDTH)
        image: Array = _read_rows(dataset, row, row + 1).ravel()[0]
        return image[within : within + count]
    width = math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
    low, within = divmod(first, width)
    rows = _read_rows(dataset, low, -(-(first + count) // width))
    return rows.reshape(-1).view(BYTE)[within : within + count]


def _read_rows(dataset: h5d.DatasetID, low: int, high: int) -> Array:
    shape, dtype = dataset.shape, dataset.dtype
    # Strings are read in their stored type: a conversion would end each at its first zero.
    as_type = h5t.py_create(dtype) if dtype.hasobject else dataset.get_type()
    values = np.zeros((high - low, *shape[1:]), dtype)
    chosen = dataset.get_space()
    if shape:
        chosen.select_hyperslab((low, *[0] * len(shape[1:])), values.shape)
    dataset.read(h5s.create_simple(values.shape), chosen, values, as_type)
    return values
